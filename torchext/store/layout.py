"""Pack format 1 (docs/formats.md): a ZIP that can be read from its end without listing it.

<kind>/<key><suffix> ...    the entries, deflated, sorted by kind and key
index                       one fixed-size record an entry, in the same order
manifest.json               holds the index's checksum
the central directory       for other tools
the archive's comment       holds the format, and the manifest's place and checksum
"""

from __future__ import annotations

import hashlib
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torchext.store import archive, entry
from torchext.store.manifest import FORMAT

INDEX = "index"
MANIFEST = "manifest.json"
RECORD = struct.Struct("<32s32sQIII")  # key, checksum, offset, stored size, size, CRC-32
COMMENT = re.compile(rb"torchext-pack 1 ([0-9a-f]{16}) ([0-9a-f]{8}) ([0-9a-f]{64})\Z")
ANY_COMMENT = re.compile(rb"torchext-pack ([0-9]{1,9}) [ -~]*\Z")

# Deflate adds five bytes a block to data that it cannot shrink.
MAX_STORED_BYTES = entry.MAX_ENTRY_BYTES + entry.MAX_ENTRY_BYTES // 1000


class Member(NamedTuple):
    """An entry as a pack stores it, which another pack can take without compressing it again."""

    kind: str
    key: str
    stored: bytes
    size: int
    crc: int

    @classmethod
    def of(cls, kind: str, key: str, data: bytes) -> Member:
        deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        return cls(kind, key, deflater.compress(data) + deflater.flush(), len(data), zlib.crc32(data))

    def expand(self) -> bytes:
        """Raises ValueError, having expanded no more than the stated size."""
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            data = inflater.decompress(self.stored, self.size + 1)
        except zlib.error as error:
            raise ValueError(f"it does not inflate ({error})") from None
        if len(data) > self.size:
            raise ValueError(f"it expands beyond its stated {self.size:,} bytes")
        if len(data) < self.size or not inflater.eof or inflater.unused_data:
            raise ValueError("it does not end where the index says")
        return data


class Record(NamedTuple):
    """An entry's line in the index. The checksum covers the stored bytes, so damage is never inflated."""

    kind: str
    key: str
    checksum: bytes
    place: archive.Placement

    @classmethod
    def read(cls, kind: str, index: bytes, number: int) -> Record:
        digits, checksum, offset, stored_size, size, crc = RECORD.unpack_from(index, number * RECORD.size)
        key = digits.hex()
        place = archive.Placement(member_name(kind, key), archive.DEFLATED, crc, stored_size, size, offset)
        return cls(kind, key, checksum, place)

    @classmethod
    def of(cls, member: Member, offset: int) -> Record:
        kind, key, stored, size, crc = member
        place = archive.Placement(member_name(kind, key), archive.DEFLATED, crc, len(stored), size, offset)
        return cls(kind, key, entry.checksum(kind, key, stored), place)

    def to_bytes(self) -> bytes:
        place = self.place
        key = bytes.fromhex(self.key)
        return RECORD.pack(key, self.checksum, place.offset, place.stored_size, place.size, place.crc)


def member_name(kind: str, key: str) -> str:
    return f"{kind}/{key}{entry.suffix(kind)}"


def spans(entries: Mapping[str, int]) -> dict[str, range]:
    """The record numbers of each kind."""
    found, start = {}, 0
    for kind in sorted(entries):
        found[kind] = range(start, start + entries[kind])
        start += entries[kind]
    return found


def records(index: bytes, entries: Mapping[str, int]) -> Iterator[Record]:
    for kind, span in spans(entries).items():
        for number in span:
            yield Record.read(kind, index, number)


def comment(offset: int, manifest: bytes) -> bytes:
    digest = hashlib.sha256(manifest).hexdigest().encode()
    return b"torchext-pack %d %016x %08x %s" % (FORMAT, offset, len(manifest), digest)


def plain(name: str, data: bytes, offset: int) -> archive.Placement:
    return archive.Placement(name, archive.STORED, zlib.crc32(data), len(data), len(data), offset)


def ending(index: bytes, manifest: bytes, entries: Mapping[str, int], offset: int) -> Iterator[bytes]:
    """Every byte after the last entry, which ends at `offset`."""
    index_place = plain(INDEX, index, offset)
    manifest_place = plain(MANIFEST, manifest, index_place.end)
    yield from (index_place.local_header(), index, manifest_place.local_header(), manifest)

    end = manifest_place.end
    for record in records(index, entries):
        header = record.place.central_header()
        end += len(header)
        yield header
    headers = index_place.central_header() + manifest_place.central_header()
    yield headers
    members, note = sum(entries.values()) + 2, comment(manifest_place.data_offset, manifest)
    yield archive.end_records(members, manifest_place.end, end + len(headers), note)
