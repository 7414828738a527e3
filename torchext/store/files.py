"""File operations that hold up on shared file systems."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{16}\.tmp")

# Errors that a network file system gives while another client replaces the file.
TRANSIENT = frozenset({errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT})
ATTEMPTS = 3


def open_for_reading(path: str | Path) -> tuple[int, os.stat_result]:
    """Open a regular file. A FIFO in its place is an error, where `open` would hang."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", str(path))
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def read_at(fd: int, offset: int, size: int) -> bytes:
    """Read `size` bytes, or up to the end. Threads and forked children may share `fd`."""
    data = os.pread(fd, size, offset)
    while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def names_in(directory: str | Path) -> list[str]:
    """A directory's names, sorted; none if it is gone or unreadable."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def discard(path: str | Path) -> bool:
    """Remove a file if that is possible, and say whether it is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def temporary_beside(path: Path) -> Path:
    # Random, because containers that share a directory also share process IDs.
    return path.with_name(f".{path.name}.{os.urandom(8).hex()}.tmp")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` whole, or not at all."""
    temporary = temporary_beside(path)
    try:
        with open(temporary, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        discard(temporary)
        raise


def discard_rivals(path: Path, own: str = "") -> None:
    """Remove other writers' unfinished copies of `path`, which makes their renames fail."""
    prefix = f".{path.name}."
    for name in os.listdir(path.parent):
        if name.startswith(prefix) and name != own:
            match = TEMPORARY.fullmatch(name)
            if match and match["name"] == path.name:
                discard(path.with_name(name))
