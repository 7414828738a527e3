"""Paths for tools that want a file, with nothing written to disk."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)  # conda-forge's Python has no os.memfd_create
_CLOSE_ON_EXEC = 1


def open_memory_file(data: bytes) -> tuple[int, Path]:
    """A descriptor, and a path that leads to it within this process for as long as it is open."""
    descriptor = _LIBC.memfd_create(b"torchext", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(data)
    return descriptor, path


@contextmanager
def memory_file(data: bytes) -> Iterator[Path]:
    descriptor, path = open_memory_file(data)
    try:
        yield path
    finally:
        os.close(descriptor)
