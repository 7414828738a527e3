"""One cache directory, format 1 (docs/formats.md). Faults are raised here; `Cache` absorbs them.

<path>/v1/<kind>/<first two digits>/<key><suffix>    the data, then the trailer
trailer: 32 bytes of SHA-256 over kind, NUL, key, NUL and the data; then b"TXCACHE1"
"""

from __future__ import annotations

import contextlib
import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchext import files
from torchext.store import entry

VERSION = "v1"
LOCKS = "locks"
REMOTES = "remotes"
USE_RESOLUTION = 3600.0  # seconds; a hit notes its use at most this often

_MAGIC = b"TXCACHE1"
_TRAILER_BYTES = 32 + len(_MAGIC)
_SHARD = re.compile(r"[0-9a-f]{2}")
_TAG_NAME = "CACHEDIR.TAG"
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# A torchext cache, format 1.\n"
_WRITE_ATTEMPTS = 50


class DamageError(OSError):
    """An entry that is not what was written."""


def note_use(file: int | Path, status: os.stat_result) -> None:
    if time.time() - status.st_mtime > USE_RESOLUTION:
        with contextlib.suppress(OSError):
            os.utime(file)


class Directory:
    def __init__(self, path: Path, *, private: bool = False) -> None:
        self.path = path
        self.root = path / VERSION
        self._root = str(self.root)  # pathlib would cost more than the rest of a hit
        self._private = private

    def file(self, kind: str, key: str) -> Path:
        return Path(self._name(kind, key))

    def _name(self, kind: str, key: str) -> str:
        return f"{self._root}/{kind}/{key[:2]}/{key}{entry.suffix(kind)}"

    def make(self, directory: Path) -> Path:
        """Create a directory under the root."""
        if not directory.is_dir():
            from platformdirs import user_cache_path

            # A directory that the user chose follows the umask, so that a group can share it.
            private = self._private or self.path == user_cache_path("torchext")
            self.path.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
            if not (self.root / _TAG_NAME).exists():  # tells backup tools to skip the cache
                with contextlib.suppress(OSError):
                    (self.root / _TAG_NAME).write_bytes(_TAG)
        return directory

    def read(self, kind: str, key: str, *, use: bool = False) -> bytes | None:
        """The entry, or None if there is none. Raises OSError if it cannot be served."""
        retries, refreshed = files.ATTEMPTS - 1, False
        while True:
            try:
                return self._read_once(kind, key, use)
            except FileNotFoundError:
                if refreshed:
                    return None
                refreshed = True
                self._refresh(kind, key)
            except (NotADirectoryError, PermissionError):
                return None
            except OSError as error:
                if error.errno not in files.TRANSIENT or not retries:
                    raise
                retries -= 1

    def _refresh(self, kind: str, key: str) -> None:
        """NFS remembers that a name was absent until its directory is opened again.

        A process that has waited for another node's build would otherwise miss once more.
        """
        for directory in (self._root, f"{self._root}/{kind}", f"{self._root}/{kind}/{key[:2]}"):
            with contextlib.suppress(OSError):
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))

    def _read_once(self, kind: str, key: str, use: bool) -> bytes:
        fd, status = files.open_for_reading(self._name(kind, key))
        try:
            size = status.st_size - _TRAILER_BYTES
            if not 0 <= size <= entry.MAX_ENTRY_BYTES:
                raise DamageError("its size is impossible")
            data = files.read_at(fd, 0, size)
            if files.read_at(fd, size, _TRAILER_BYTES) != _trailer(kind, key, data):
                raise DamageError("its checksum does not match")
            if use:
                note_use(fd, status)
            return data
        finally:
            os.close(fd)

    def write(self, kind: str, key: str, produce: Callable[[], bytes]) -> int:
        """Store what `produce` returns, unless another writer gets in between: then ask again.

        A writer creates its temporary file, removes every rival's, and only then calls `produce`.
        Of two that overlap, the earlier one has either finished or lost its file. So a `produce`
        that reads the entry loses no change, even where locks do not work. Returns the size.
        """
        path = self.file(kind, key)
        attempt = 0
        while True:
            attempt += 1
            try:
                self.make(path.parent)
                with files.replacing(path) as file:
                    files.discard_rivals(path, own=os.path.basename(file.name))
                    data = produce()
                    if len(data) > entry.MAX_ENTRY_BYTES:
                        raise OSError(errno.EFBIG, "the entry is too large", str(path))
                    file.write(data)
                    file.write(_trailer(kind, key, data))
                return len(data)
            except OSError as error:
                lost_race = error.errno in (errno.ENOENT, errno.ESTALE) and path.parent.is_dir()
                retry = lost_race or error.errno in (errno.ENOENT, *files.TRANSIENT)
                if not retry or attempt >= (_WRITE_ATTEMPTS if lost_race else files.ATTEMPTS):
                    raise
            # The system's generator: a job's seeded one is not ours to advance.
            time.sleep(random.SystemRandom().uniform(0, min(0.001 * 2**attempt, 0.2)))

    def kinds(self) -> list[str]:
        """Every kind that has a directory, empty or not."""
        names = files.names_in(self.root)
        nested = [
            entry.kind_for(name, target)
            for name in entry.FORMS
            for target in files.names_in(self.root / name)
        ]
        return sorted(filter(entry.is_kind, names + nested))

    def shards(self, kind: str, prefix: str = "") -> list[str]:
        names = [prefix[:2]] if len(prefix) >= 2 else files.names_in(self.root / kind)
        return [name for name in names if _SHARD.fullmatch(name) and name.startswith(prefix[:2])]

    def keys(self, kind: str, prefix: str = "") -> Iterator[str]:
        for shard in self.shards(kind, prefix):
            for name in files.names_in(f"{self._root}/{kind}/{shard}"):
                if name.startswith(prefix) and is_entry_file(kind, shard, name):
                    yield name[:64]


def is_entry_file(kind: str, shard: str, name: str) -> bool:
    return name[64:] == entry.suffix(kind) and name.startswith(shard) and entry.is_key(name[:64])


def _trailer(kind: str, key: str, data: bytes) -> bytes:
    return entry.checksum(kind, key, data) + _MAGIC
