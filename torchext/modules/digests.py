"""What a file holds. An installer's record of it is taken where the file has not been touched since."""

import base64
import functools
import os
import re
from contextlib import suppress
from pathlib import Path

from torchext.targets.installed import file_digest

DIGITS = 24
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/(([^/]+)/.*)")
_RECORDED = re.compile(r"^([^,\n]+),sha256=([\w-]{43}),(\d+)$", re.MULTILINE)
_real_folder = functools.cache(os.path.realpath)


def digest_of(path: str) -> str:
    """Empty if there is no such file."""
    with suppress(OSError):
        status = os.stat(path)
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return ""


@functools.cache
def _digest(path: str, size: int, modified: int, *_: int) -> str:
    folder, name = os.path.split(path)
    if found := _INSTALLED.fullmatch(f"{_real_folder(folder)}/{name}"):
        for installed, files in _records(found[1], found[3]):
            # An image whose times were all made equal could hide an edit, so equal is not enough.
            if (line := files.get(found[2])) and int(line[1]) == size and modified < installed:
                return base64.urlsafe_b64decode(f"{line[0]}=").hex()[:DIGITS]
    return file_digest(path).hex()[:DIGITS]


@functools.cache
def _records(site: str, package: str) -> list[tuple[int, dict[str, list[str]]]]:
    """The one distribution of a like name that has files there: when it was installed, and what it wrote."""
    found = []
    for record in Path(site).glob(f"*{package.strip('_').partition('_')[0]}*.dist-info/RECORD"):
        text = record.read_text("utf-8", "replace")
        if f"\n{package}/" in text:
            found.append((record.stat().st_mtime_ns, {name: rest for name, *rest in _RECORDED.findall(text)}))
    return found if len(found) == 1 else []
