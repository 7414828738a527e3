"""The cache: a directory shared by processes, whose faults never stop a job."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import itertools
import logging
import os
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from torchext import files
from torchext.store import entry, locks, pruning
from torchext.store.directory import LOCKS, USE_RESOLUTION, Directory

_log = logging.getLogger("torchext")


class _CallersError(Exception):
    """Carries an OSError that is not the cache's past the code that absorbs the cache's."""


class Cache:
    """Checksummed entries under `path`.

    What cannot be written there (read-only, full, another user's) goes to an overflow directory
    that is private to this user and node. Later processes find it there.
    """

    patience = locks.Patience()
    update_patience = locks.Patience(silent=2.0, total=5.0)
    seconds_for_pruning = 2.0

    def __init__(self, path: str | os.PathLike[str], read_only: bool = False) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.read_only = read_only
        self.damaged: set[tuple[str, str]] = set()  # entries that were present and could not be served
        self.failed_writes = 0
        self.main = Directory(self.path)
        name = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]
        temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self._overflow_path = f"{temporary}/torchext-{os.geteuid()}-{name}"
        self._overflow = Directory(Path(self._overflow_path), private=True)

    def __repr__(self) -> str:
        return f"Cache({str(self.path)!r}, read_only={self.read_only})"

    def writable_paths(self) -> list[Path]:
        """Where another process must be allowed to write, to add to this cache."""
        for directory in (self.main, self._overflow):
            with contextlib.suppress(OSError):
                if os.access(directory.make(directory.root), os.W_OK):
                    return [directory.root]
        return []

    def get(self, kind: str, key: str) -> bytes | None:
        return next(self.find(kind, key), None)

    def find(self, kind: str, key: str) -> Iterator[bytes]:
        entry.check_name(kind, key)
        for directory in self.directories():
            try:
                data = directory.read(kind, key, use=not self.read_only)
            except OSError:
                self.damaged.add((kind, key))
            else:
                if data is not None:
                    yield data

    def keys(self, kind: str, prefix: str = "") -> Iterator[str]:
        entry.check_kind(kind)
        merged = heapq.merge(*(each.keys(kind, prefix) for each in self.directories()))
        return (key for key, _ in itertools.groupby(merged))

    def kinds(self) -> list[str]:
        found = {kind for directory in self.directories() for kind in directory.kinds()}
        return sorted(kind for kind in found if next(self.keys(kind), None))

    def put(self, kind: str, key: str, data: bytes) -> None:
        entry.check_name(kind, key)
        self._write(kind, key, lambda: data)

    def update(self, kind: str, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        """Replace the entry with `change(entry)`, and return that even if it cannot be stored.

        `change` is called again if another process wrote the entry meanwhile.
        """
        entry.check_name(kind, key)
        result: bytes | None = None

        def produce() -> bytes:
            nonlocal result
            try:
                result = change(self.get(kind, key))
            except OSError as error:
                raise _CallersError(error) from None
            return result

        try:
            with self._hold(f"update\0{kind}\0{key}", self.update_patience, wait=True):
                self._write(kind, key, produce)
            return produce() if result is None else result
        except _CallersError as carrier:
            raise carrier.args[0] from None

    @contextlib.contextmanager
    def lock(self, name: str, longer: float = 0.0) -> Iterator[None]:
        """Let one process work while the others wait, for `longer` beyond `patience`. Not re-entrant."""
        with self._hold(name, replace(self.patience, total=self.patience.total + longer), wait=True):
            yield

    @contextlib.contextmanager
    def try_lock(self, name: str) -> Iterator[bool]:
        """False if another process is at this work. Where locks do not work, True."""
        with self._hold(name, self.patience, wait=False) as state:
            yield state is not locks.LockState.BUSY

    def directories(self) -> tuple[Directory, ...]:
        """Where entries may be. The overflow comes first: what it holds was written later."""
        if not self.read_only and self._overflow_is_ours():
            return self._overflow, self.main
        return (self.main,)

    def destinations(self) -> Iterator[Directory]:
        """Where to try a write, in order."""
        if self.read_only:
            return
        yield self.main
        with contextlib.suppress(OSError):
            os.mkdir(self._overflow_path, 0o700)
        if self._overflow_is_ours():
            yield self._overflow

    def note_written(self, directory: Directory, size: int) -> None:
        """Keep the directory near its size limit. A prune that takes long goes on in the background."""
        limit = pruning.limit(self.main)

        def prune() -> None:
            with self.try_lock("prune") as chosen:
                if chosen:  # running jobs and builds may still need what they used lately
                    pruning.prune(directory, limit, spare=2 * USE_RESOLUTION)

        if pruning.is_due(limit, size):
            pruner = threading.Thread(target=prune, name="torchext-prune", daemon=True)
            with contextlib.suppress(RuntimeError):  # out of threads, or the interpreter is exiting
                pruner.start()
                pruner.join(self.seconds_for_pruning)

    def _overflow_is_ours(self) -> bool:
        # Anyone can create this name, and what it holds gets run.
        if not os.access(self._overflow_path, os.F_OK):
            return False
        try:
            status = os.lstat(self._overflow_path)
        except OSError:
            return False
        mine = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        return mine and stat.S_ISDIR(status.st_mode)

    def _write(self, kind: str, key: str, produce: Callable[[], bytes]) -> None:
        for directory in self.destinations():
            try:
                size = directory.write(kind, key, produce)
            except OSError as error:
                if not self.failed_writes:
                    _log.warning(
                        "torchext: cannot write to the cache at %s (%s); trying %s instead",
                        self.path,
                        error.strerror or error,
                        self._overflow_path,
                    )
                self.failed_writes += 1
                continue
            if directory is self.main and self._overflow_is_ours():
                files.discard(self._overflow.file(kind, key))
            self.note_written(directory, size)
            return

    @contextlib.contextmanager
    def _hold(self, name: str, patience: locks.Patience, *, wait: bool) -> Iterator[locks.LockState]:
        filename = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest() + ".lock"
        for directory in self.destinations():
            try:
                path = directory.make(directory.root / LOCKS) / filename
            except OSError:
                continue
            with locks.hold(path, patience, wait=wait) as state:
                if state is not locks.LockState.BROKEN:
                    if wait and state is locks.LockState.BUSY:
                        _log.info("torchext: no longer waiting for %s", path)
                    yield state
                    return
        _log.info("torchext: locks do not work in %s", self.path)
        yield locks.LockState.BROKEN
