"""Starting a process so that it, and all that it starts, ends when its parent does."""

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import Any, BinaryIO

from torchext.errors import BuildError, UsageError

# A new session would also get a share of the CPU of its own, whatever its priority.
OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)
_SILENCES_WHILE_BUSY = 8
_FULL = 4 << 20  # bytes left
_lifelines: set[BinaryIO] = set()

# Forks wait for it: one would keep a starting process's pipes open, and `Popen` waiting.
starting = threading.RLock()


@contextmanager
def supervised(command: Sequence[str], keep: Sequence[int] = (), **options: Any) -> Iterator[Any]:
    """A `Popen` in its own process group, which Ctrl-C does not reach. It keeps the descriptors `keep`.

    The kernel kills the group when a pipe that only this process writes to is closed: at the end of the
    block, or when this process dies in any way.
    """
    fill_standard_streams()
    with ExitStack() as stack:
        with starting:
            theirs, ours = os.pipe()
            stack.callback(os.close, theirs)
            _lifelines.add(lifeline := stack.enter_context(open(ours, "wb", 0)))
            stack.callback(_lifelines.discard, lifeline)
            process = stack.enter_context(Popen(command, pass_fds=[theirs, *keep], **OWN_GROUP, **options))
        stack.callback(process.kill)
        stack.callback(lifeline.close)
        fcntl.fcntl(theirs, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        yield process


def stop_children() -> None:
    """Ends every supervised process. In a fork, which does not own them, it lets go of them."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(
    before=starting.acquire, after_in_parent=starting.release, after_in_child=starting.release
)
os.register_at_fork(after_in_child=stop_children)


def fill_standard_streams() -> None:
    """Where one is closed, the next file opened would take its place and get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def process_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat from its state on. The name before them may hold anything."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def state_of(pid: int) -> str:
    with suppress(OSError, IndexError):
        return process_fields(pid)[0].decode()
    return ""


class Silence:
    """A process's, from now on. It may last `seconds`, or several times that while the process computes."""

    def __init__(self, seconds: float) -> None:
        self._since, self._seconds, self._spans = time.monotonic(), seconds, 1

    def hang(self, pid: int) -> str | None:
        if time.monotonic() > self._since + (seconds := self._spans * self._seconds):
            if state_of(pid) != "R" or self._spans >= _SILENCES_WHILE_BUSY:
                return f"hung (no progress for {seconds:g} s)"
            self._spans += 1
        return None


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


class Raised(Exception):
    """Stands for an exception in a child, whose class the parent may not be able to import."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(kind, text)
        self.kind, self.text = kind, text

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def failure(message: str, output: Iterable[str], status: int = 0, cause: Raised | None = None) -> BuildError:
    """A child's. A linker that runs out of room dies of a bus error, and says nothing."""
    with suppress(OSError):
        if shutil.disk_usage(directory := tempfile.gettempdir()).free < _FULL:
            hint = "make room there, or name another in TMPDIR"
            return BuildError(f"the temporary directory, {directory}, is full", hint=hint)
    hint = "it may have run out of memory; -j 1 runs one process at a time"
    error = BuildError(message, evidence=output, hint=hint if status == -signal.SIGKILL else None)
    error.__cause__ = cause
    return error


def job_count(asked: int | None) -> int:
    """For `-j`."""
    if asked is not None and asked < 1:
        raise UsageError(f"jobs must be at least 1, not {asked}")
    return asked or usable_cores()


def usable_cores() -> int:
    """The affinity mask, or a container's CPU quota where that is less."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, max(1, -(-quota // period)))
    return cores
