"""Locks that only save duplicate work: every wait is bounded, and no fault is raised.

The kernel frees a killed holder's lock. A holder that is suspended, or whose node is gone, keeps
it, and its process ID means nothing in another container. So a live holder touches the lock file,
and a waiter that sees no touch for a while, by its own clock, removes the file and starts afresh.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchext.files import discard

if TYPE_CHECKING:
    from filelock import BaseFileLock

_FIRST_POLL = 0.002
_LAST_POLL = 0.2
_inherited: list[BaseFileLock] = []


@dataclass(frozen=True)
class Patience:
    """How long a waiter waits, in seconds."""

    silent: float = 15.0  # for a holder that shows no sign of life
    total: float = 300.0  # for any holder


class LockState(enum.Enum):
    HELD = "held"
    BUSY = "busy"
    BROKEN = "broken"  # locks do not work here


@contextlib.contextmanager
def hold(path: Path, patience: Patience, *, wait: bool = True) -> Iterator[LockState]:
    """Enter with the lock at `path` if it can be had, and without it otherwise."""
    import filelock  # slow to import, and a hit never gets here

    try:
        lock = filelock.FileLock(path, thread_local=False)
        won = _acquire(lock, path, patience) if wait else _acquire_now(lock, path, patience)
        state = LockState.HELD if won else LockState.BUSY
    except Exception:  # each release of filelock has its own errors and warnings for a lack of flock
        state = LockState.BROKEN
    if state is not LockState.HELD:
        yield state
        return

    owner = os.getpid()
    released = threading.Event()
    try:
        _start_heartbeat(path, patience.silent / 10, released)
        yield state
    finally:
        if os.getpid() != owner:
            _inherited.append(lock)  # the parent's lock, which filelock 3 would release when collected
        else:
            released.set()
            discard(path)
            with contextlib.suppress(Exception):
                lock.release()


def _attempt(lock: BaseFileLock) -> bool:
    import filelock

    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        _check_flock(lock.lock_file)
        return False
    return True


def _check_flock(path: str) -> None:
    """Raises where flock itself fails, as on NFS with no lock daemon. filelock 3 takes that for a holder."""
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # For ENOSYS, filelock either raises or has another kind of lock.
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE, errno.ENOSYS):
            raise


def _acquire(lock: BaseFileLock, path: Path, patience: Patience) -> bool:
    start = heard = time.monotonic()
    last = None
    pause = _FIRST_POLL
    while not _attempt(lock):
        now, beat = time.monotonic(), _last_beat(path)
        if now - start > patience.total:
            return False
        if beat != last:
            last, heard = beat, now
        elif now - heard > patience.silent:
            if not discard(path):
                return False
            heard = now
        time.sleep(pause)
        pause = min(pause * 1.5, _LAST_POLL)
    return True


def _acquire_now(lock: BaseFileLock, path: Path, patience: Patience) -> bool:
    if _attempt(lock):
        return True
    # With no time to watch the holder, compare clocks, and allow them to differ widely.
    beat = _last_beat(path)
    abandoned = beat is not None and time.time() - beat > patience.total
    return abandoned and discard(path) and _attempt(lock)


def _last_beat(path: Path) -> float | None:
    # The access time, because some releases of filelock truncate the file at each attempt.
    try:
        return os.stat(path).st_atime
    except OSError:
        return None


def _start_heartbeat(path: Path, interval: float, released: threading.Event) -> None:
    def beat() -> None:
        while not released.wait(interval):
            with contextlib.suppress(OSError):
                os.utime(path)

    with contextlib.suppress(RuntimeError):  # out of threads, or the interpreter is exiting
        threading.Thread(target=beat, name="torchext-lock", daemon=True).start()
