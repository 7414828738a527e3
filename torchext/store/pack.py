"""Reading a pack. Opening checks the manifest and the index; each entry is checked as it is read."""

from __future__ import annotations

import bisect
import hashlib
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from torchext import files
from torchext.errors import PackError
from torchext.redaction import redact_url
from torchext.store import archive, diagnosis, entry, layout
from torchext.store.address import PackAddress
from torchext.store.layout import RECORD, Member, Record
from torchext.store.manifest import MAX_MANIFEST_BYTES, Manifest

_TAIL_BYTES = 512


class Pack:
    """A read-only pack. It keeps its file open, so a newer pack may take its path meanwhile."""

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.name = name or redact_url(os.fspath(path))  # for messages
        self.damaged: set[tuple[str, str]] = set()  # entries that were present and could not be served
        try:
            self._fd, status = files.open_for_reading(self.path)
            weakref.finalize(self, os.close, self._fd).atexit = False
            self.size = status.st_size
            self._open()
        except OSError as error:
            raise PackError(f"cannot read the pack {self.name}: {error.strerror}") from None
        except ValueError as error:
            raise self.refusal(str(error)) from None
        self._spans = layout.spans(self.manifest.entries)

    def __repr__(self) -> str:
        return f"Pack({self.name!r})"

    def __reduce__(self) -> tuple[type[Pack], tuple[Path, str]]:
        return type(self), (self.path, self.name)

    def get(self, kind: str, key: str) -> bytes | None:
        entry.check_name(kind, key)
        span = self._spans.get(kind, range(0))
        digits = bytes.fromhex(key)
        number = self._first(span, digits)
        if number == span.stop or self._key(number) != digits:
            return None
        try:
            return self._member(Record.read(kind, self._index, number)).expand()
        except (OSError, ValueError):
            self._note_damage(kind, key)
            return None

    def find(self, kind: str, key: str) -> Iterator[bytes]:
        if (data := self.get(kind, key)) is not None:
            yield data

    def keys(self, kind: str, prefix: str = "") -> Iterator[str]:
        entry.check_kind(kind)
        lowest = prefix.ljust(64, "0")
        if not entry.is_key(lowest):
            return
        span = self._spans.get(kind, range(0))
        for number in range(self._first(span, bytes.fromhex(lowest)), span.stop):
            key = self._key(number).hex()
            if not key.startswith(prefix):
                return
            yield key

    def kinds(self) -> list[str]:
        return [kind for kind, span in self._spans.items() if span]

    def records(self) -> Iterator[Record]:
        return layout.records(self._index, self.manifest.entries)

    def read(self, record: Record) -> tuple[Member, bytes]:
        """An entry, stored and expanded. Unlike `get`, this raises PackError for damage."""
        try:
            member = self._member(record)
            data = member.expand()
            if zlib.crc32(data) != member.crc:
                raise ValueError("its CRC-32 does not match")
        except (OSError, ValueError) as error:
            raise self.refusal(f"{record.place.name} is damaged: {error}") from None
        return member, data

    def scan(self) -> Iterator[tuple[Member, bytes]]:
        """Every entry in order. Running to the end proves each byte of the file, or raises PackError."""
        offset, expanded, previous = 0, 0, ("", "")
        for record in self.records():
            if record.place.offset != offset or (record.kind, record.key) <= previous:
                raise self.refusal(f"{record.place.name} overlaps another member, or is out of order")
            expanded += record.place.size
            member, data = self.read(record)
            if expanded > self.manifest.expanded_bytes:
                raise self.refusal("it expands beyond the size that its manifest states")
            self._expect(record.place.local_header(), offset)
            yield member, data
            offset, previous = record.place.end, (record.kind, record.key)
        for piece in layout.ending(self._index, self._manifest_bytes, self.manifest.entries, offset):
            offset = self._expect(piece, offset)
        if offset != self.size:
            raise self._altered()

    def sha256(self) -> str:
        """What `sha256sum` prints for the file."""
        digest = hashlib.sha256()
        for offset in range(0, self.size, 1 << 20):
            digest.update(self._read(offset, 1 << 20))
        return digest.hexdigest()

    def check_pin(self, source: PackAddress) -> None:
        if source.sha256 and (found := self.sha256()) != source.sha256:
            raise PackError(
                f"{source.name} is not the pack that was pinned",
                evidence=[f"pinned sha256={source.sha256}", f"found  sha256={found}"],
                hint="pin the new digest if the pack was meant to change",
            )

    def refusal(self, cause: str) -> PackError:
        return PackError(
            f"{self.name} is not a usable pack", evidence=[cause], hint="copy or build the pack again"
        )

    def _open(self) -> None:
        tail = self._read(max(0, self.size - _TAIL_BYTES), _TAIL_BYTES)
        comment = layout.COMMENT.search(tail)
        if comment is None:
            diagnosis.refuse_newer_format(tail, self.name)
            raise ValueError(diagnosis.explain(self._fd, self.size))
        offset, size = int(comment[1], 16), int(comment[2], 16)
        if size > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest has {size:,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}")
        self._manifest_bytes = self._read(min(offset, self.size), size)
        if layout.comment(offset, self._manifest_bytes) != comment[0]:
            raise ValueError(diagnosis.explain(self._fd, self.size, "its manifest fails its checksum"))
        try:
            self.manifest = Manifest.from_bytes(self._manifest_bytes)
        except ValueError as error:
            raise ValueError(f"its manifest is malformed: {error}") from None
        if excess := self.manifest.excess():
            raise ValueError(excess)

        directory_end = self.size - archive.END_BYTES - len(comment[0])
        if directory_end < offset + size or not tail.endswith(
            archive.end_records(self.manifest.count + 2, offset + size, directory_end, comment[0])
        ):
            raise self._altered()
        index_size = self.manifest.count * RECORD.size
        index_end = offset - layout.plain(layout.MANIFEST, b"", 0).data_offset
        self._index = self._read(index_end - index_size, index_size) if index_size <= index_end else b""
        digest = hashlib.sha256(self._index).hexdigest()
        if len(self._index) != index_size or digest != self.manifest.index_sha256:
            raise ValueError("its index fails its checksum")

    def _key(self, number: int) -> bytes:
        start = number * RECORD.size
        return self._index[start : start + 32]

    def _first(self, span: range, digits: bytes) -> int:
        return span.start + bisect.bisect_left(span, digits, key=self._key)

    def _member(self, record: Record) -> Member:
        place = record.place
        if place.size > entry.MAX_ENTRY_BYTES or place.stored_size > layout.MAX_STORED_BYTES:
            size = max(place.size, place.stored_size)
            raise ValueError(f"it claims {size:,} bytes, and the limit is {entry.MAX_ENTRY_BYTES:,}")
        if place.end > self.size:
            raise ValueError("it lies beyond the end of the file")
        stored = self._read(place.data_offset, place.stored_size)
        if entry.checksum(record.kind, record.key, stored) != record.checksum:
            raise ValueError("its checksum does not match")
        return Member(record.kind, record.key, stored, place.size, place.crc)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return files.read_at(self._fd, offset, size)
        except OSError as error:
            if error.errno not in files.TRANSIENT:
                raise
        # A stale handle stays stale. Should the path lead to another pack by now, checksums will tell.
        fd, _ = files.open_for_reading(self.path)
        try:
            return files.read_at(fd, offset, size)
        finally:
            os.close(fd)

    def _expect(self, piece: bytes, offset: int) -> int:
        if self._read(offset, len(piece)) != piece:
            raise self._altered()
        return offset + len(piece)

    def _altered(self) -> PackError:
        return self.refusal(diagnosis.explain(self._fd, self.size, "its ZIP records were altered"))

    def _note_damage(self, kind: str, key: str) -> None:
        self.damaged.add((kind, key))
