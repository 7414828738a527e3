"""Paths for tools that want a file, with nothing written to disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def open_memory_file(data: bytes) -> tuple[int, Path]:
    """A descriptor, and a path that leads to it within this process for as long as it is open."""
    descriptor = os.memfd_create("torchext")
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
