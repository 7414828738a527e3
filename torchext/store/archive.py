"""The ZIP records of a pack.

`zipfile` holds every member's description in memory, cannot copy a member without compressing it
again, and accepts many spellings of one archive. A pack has one spelling, which these functions
give, so that a writer can stream and a check can compare every byte.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from torchext.files import read_at

STORED = 0
DEFLATED = 8
LOCAL_SIGNATURE = b"PK\3\4"
END_SIGNATURE = b"PK\5\6"
END_BYTES = 56 + 20 + 22

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_END64_LOCATOR = struct.Struct("<4sIQI")
_CENTRAL_SIGNATURE = b"PK\1\2"
_ZIP20, _ZIP64 = 20, 45
_MADE_ON_UNIX = 3 << 8 | _ZIP64
_DATE = 1 << 5 | 1  # 1980-01-01
_MODE = 0o100644 << 16
_FAR = 0xFFFFFFFF


class Placement(NamedTuple):
    """One member of the archive. `offset` is that of its local header."""

    name: str
    method: int
    crc: int
    stored_size: int
    size: int
    offset: int

    @property
    def data_offset(self) -> int:
        return self.offset + _LOCAL.size + len(self.name)

    @property
    def end(self) -> int:
        return self.data_offset + self.stored_size

    def local_header(self) -> bytes:
        return _LOCAL.pack(LOCAL_SIGNATURE, _ZIP20, *self._shared(), 0) + self.name.encode()

    def central_header(self) -> bytes:
        far = self.offset >= _FAR
        extra = struct.pack("<2HQ", 1, 8, self.offset) if far else b""
        versions = (_MADE_ON_UNIX, _ZIP64 if far else _ZIP20)
        place = (len(extra), 0, 0, 0, _MODE, min(self.offset, _FAR))
        fixed = _CENTRAL.pack(_CENTRAL_SIGNATURE, *versions, *self._shared(), *place)
        return fixed + self.name.encode() + extra

    def _shared(self) -> tuple[int, ...]:
        return 0, self.method, 0, _DATE, self.crc, self.stored_size, self.size, len(self.name)


def end_records(members: int, start: int, end: int, comment: bytes) -> bytes:
    """What follows a central directory that runs from `start` to `end`."""
    size, few = end - start, min(members, 0xFFFF)
    return (
        _END64.pack(b"PK\6\6", 44, _MADE_ON_UNIX, _ZIP64, 0, 0, members, members, size, start)
        + _END64_LOCATOR.pack(b"PK\6\7", 0, end, 1)
        + _END.pack(END_SIGNATURE, 0, 0, few, few, min(size, _FAR), min(start, _FAR), len(comment))
        + comment
    )


def directory_start(end_record: bytes) -> int | None:
    """Where any tool's end record says that the central directory starts. None if it is cut."""
    if len(end_record) < _END.size:
        return None
    *_, start, comment_bytes = _END.unpack_from(end_record)
    return int(start) if len(end_record) >= _END.size + comment_bytes else None


def listing(fd: int, offset: int) -> Iterator[tuple[str, int]]:
    """Names and claimed sizes in any tool's central directory, for as long as it makes sense."""
    while len(fixed := read_at(fd, offset, _CENTRAL.size)) == _CENTRAL.size:
        if not fixed.startswith(_CENTRAL_SIGNATURE):
            return
        size, name_bytes, extra_bytes, comment_bytes = _CENTRAL.unpack(fixed)[9:13]
        yield read_at(fd, offset + _CENTRAL.size, name_bytes).decode(errors="replace"), size
        offset += _CENTRAL.size + name_bytes + extra_bytes + comment_bytes
