"""File operations that hold up on shared file systems, and files in memory."""

import contextlib
import ctypes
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

_LIBC = ctypes.CDLL(None, use_errno=True)  # conda-forge's Python has no os.memfd_create
_CLOSE_ON_EXEC = 1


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


def is_taken(path: str | os.PathLike[str]) -> bool:
    """An empty file, as mktemp leaves it, is not."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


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


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` whole, or not at all."""
    # Random, because containers that share a directory also share process IDs. A name may have 255 bytes.
    temporary = path.with_name(f".{os.fsdecode(os.fsencode(path.name)[:233])}.{os.urandom(8).hex()}.tmp")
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


def open_memory_file(data: bytes) -> tuple[int, Path]:
    """A descriptor, and a path that leads to it within this process for as long as it is open."""
    descriptor = _LIBC.memfd_create(b"torchext", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(data)
    return descriptor, path


@contextlib.contextmanager
def memory_file(data: bytes) -> Iterator[Path]:
    descriptor, path = open_memory_file(data)
    with open(descriptor, "rb", 0):
        yield path
