"""The embedded writer, whose bytes equal clang-offload-bundler's. csrc/loader/bundle.h has the format."""

import struct
from collections.abc import Iterable, Sequence

from torchext.errors import BundleError

ALIGNMENT = 4096

# The same on every build machine, so that equal kernels are equal files. HIP never reads this entry.
HOST_ID = "host-x86_64-unknown-linux-gnu"
DEVICE_ID_PREFIX = "hipv4-amdgcn-amd-amdhsa--"

_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_ENTRY = struct.Struct("<QQQ")
_BYTES_THAT_HIP_SEARCHES = 4096


def write_bundle(entries: Sequence[tuple[str, bytes]]) -> bytes:
    # The bundler writes a dash after the host's triple. Given that dash, clang 19's repeats the whole ID.
    entries = [(f"{name}-" if name == HOST_ID else name, content) for name, content in entries]
    table = [_MAGIC, struct.pack("<Q", len(entries))]
    end = sum(map(len, table)) + sum(_ENTRY.size + len(name.encode()) for name, _ in entries)
    if end > _BYTES_THAT_HIP_SEARCHES:
        raise BundleError(
            f"{len(entries)} entries are too many for one bundle",
            evidence=[f"their table takes {end} bytes, and HIP reads {_BYTES_THAT_HIP_SEARCHES}"],
        )
    contents = []
    for name, content in entries:
        padding = -end % ALIGNMENT
        table += [_ENTRY.pack(end + padding, len(content), len(name.encode())), name.encode()]
        contents += [bytes(padding), content]
        end += padding + len(content)
    return b"".join(table + contents)


def write_host_entry(records: Iterable[Sequence[str | int]]) -> bytes:
    lines = ["torchext\t1"]
    for record in records:
        fields = [str(int(field)) if isinstance(field, int) else field for field in record]
        for field in fields:
            if any(separator in field for separator in "\t\n\0"):
                raise BundleError(f"a bundle cannot hold the name {field!r}", hint="use printable characters")
        lines.append("\t".join(fields))
    return "".join(f"{line}\n" for line in lines).encode()
