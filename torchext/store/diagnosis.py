"""Names the cause once a file has failed to read as a pack. Nothing is expanded here."""

from __future__ import annotations

import itertools

from torchext import files
from torchext.errors import PackError
from torchext.store import archive, entry, layout
from torchext.store.manifest import FORMAT

_LONGEST_TAIL = 22 + 0xFFFF  # an end record with the longest comment
_MEMBERS_EXAMINED = 200_000


def refuse_newer_format(tail: bytes, name: str) -> None:
    comment = layout.ANY_COMMENT.search(tail)
    if comment and int(comment[1]) > FORMAT:
        raise PackError(
            f"{name} has pack format {int(comment[1])}, and this torchext reads format {FORMAT}",
            hint="upgrade torchext, or build the pack with this release",
        )


def explain(fd: int, size: int, symptom: str | None = None) -> str:
    """The deepest cause that can be found, and otherwise `symptom`."""
    head = files.read_at(fd, 0, 64)
    tail = files.read_at(fd, max(0, size - _LONGEST_TAIL), _LONGEST_TAIL)
    end = tail.rfind(archive.END_SIGNATURE)
    start = archive.directory_start(tail[end:]) if end >= 0 else None
    if start is not None and (stranger := _stranger(fd, start)):
        return stranger
    if symptom:
        return symptom
    if not head:
        return "it is empty"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; `git lfs pull` fetches the pack"
    if head.lstrip().startswith(b"<"):
        return "it is an HTML or XML page, such as a server's login or error page"
    if not head.startswith((archive.LOCAL_SIGNATURE[: len(head)], archive.END_SIGNATURE)):
        return "it is not a ZIP archive"
    if start is None:
        return f"it is cut short, at {size:,} bytes"
    if b"torchext-pack" in tail[end:]:
        return "its last bytes were altered, or more were added"
    return "it is a ZIP archive without a pack's index: another tool wrote it, or zipped it again"


def _stranger(fd: int, start: int) -> str | None:
    for name, size in itertools.islice(archive.listing(fd, start), _MEMBERS_EXAMINED):
        if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
            return f"its member {name!r:.120} would escape the folder"
        if size > entry.MAX_ENTRY_BYTES:
            return (
                f"its member {name!r:.120} expands to {size:,} bytes or more, "
                f"and the limit is {entry.MAX_ENTRY_BYTES:,}"
            )
    return None
