"""Runs a command so that it behaves as it would unwrapped, while its output is copied to a log."""

import contextlib
import errno
import fcntl
import os
import select
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchext.processes.logs import Log
from torchext.processes.watcher import watching

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.05
_LINGER_SECONDS = 1.0  # for the output of processes that outlive the command
_GROUP_LINGER_SECONDS = 30.0  # a script dies at once on a signal, and its workers are still shutting down
_CHUNK = 1 << 20  # no less than a pipe holds, so one read empties it


def run_in_foreground(
    command: Sequence[str],
    environ: Mapping[str, str],
    log: Log | None,
    *,
    stdout: int,
    group: bool,
    folders: Sequence[Path] | None = None,
) -> int:
    """Returns the exit code as a shell reports it. With `group`, signals reach the descendants too.

    Given its temporary `folders`, they and all of the command's processes go if this process is killed.
    """
    with _held_signals() as held, contextlib.ExitStack() as stack:
        mark = None if folders is None else stack.enter_context(watching(folders))
        relays = [stack.enter_context(_Relay(shown, log)) for shown in (stdout, 2)] if log else []
        out, err = [relay.child_end for relay in relays] or (stdout, 2)
        child = subprocess.Popen(
            command,
            env=environ,
            stdout=out,
            stderr=err,
            start_new_session=group,
            preexec_fn=mark,
            close_fds=False,  # MPI and PMI launchers hand their ranks open descriptors
        )
        with held.blocked():  # after the child starts, since it would inherit the mask
            for relay in relays:
                relay.start()
            while child.poll() is None:
                held.forward(child.pid, group)
            deadline = time.monotonic() + (_GROUP_LINGER_SECONDS if group else _LINGER_SECONDS)
            while any(relay.is_alive() for relay in relays) and time.monotonic() < deadline:
                held.forward(child.pid if group else None, group)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


class _Signals:
    def __init__(self, numbers: list[signal.Signals]) -> None:
        self._numbers = numbers
        self.caught: list[int] = []  # by the handler: while the child starts, or in a caller's thread

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def forward(self, pid: int | None, group: bool) -> None:
        """Waits a moment, and passes on what arrives."""
        if info := signal.sigtimedwait(self._numbers, _POLL_SECONDS):
            # The terminal sends Ctrl-C to our whole group. A server takes a second one as "stop now".
            typed = info.si_code > 0 and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if group or not typed:
                self.caught.append(info.si_signo)
        while self.caught and pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if group else os.kill)(pid, self.caught.pop(0))


@contextlib.contextmanager
def _held_signals() -> Iterator[_Signals]:
    # Only the main thread may handle signals, and one that is ignored, as under nohup, stays so.
    main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _FORWARDED if main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    held = _Signals(numbers)
    previous = {n: signal.signal(n, lambda number, _: held.caught.append(number)) for n in numbers}
    try:
        yield held
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Relay(threading.Thread):
    """Copies one of the child's streams to ours and to the log. It is a terminal when ours is."""

    def __init__(self, shown: int, log: Log) -> None:
        super().__init__(daemon=True)
        self._shown, self._log = shown, log
        self._finishing = threading.Event()
        self._source, self.child_end = _terminal_like(shown) or os.pipe()

    def __enter__(self) -> "_Relay":
        return self

    def __exit__(self, *raised: object) -> None:
        if self.ident is None:
            os.close(self._source)
            os.close(self.child_end)
        else:
            self._finishing.set()
            self.join()

    def run(self) -> None:
        os.close(self.child_end)
        try:
            while not self._finishing.is_set():
                if _wait_for(self._source, select.POLLIN, _POLL_SECONDS) and not self._copy():
                    return
            # What the command wrote may still wait behind a slow reader. A terminal gives it in pieces.
            left = _CHUNK
            while left > 0 and _wait_for(self._source, select.POLLIN, 0) and (copied := self._copy()):
                left -= copied
        finally:
            os.close(self._source)

    def _copy(self) -> int:
        try:
            data = os.read(self._source, _CHUNK)
        except OSError:  # how a terminal says that its other end is closed
            return 0
        self._log.write(data)
        try:
            _write_all(self._shown, data)
        except OSError as error:
            if error.errno == errno.EPIPE:  # as under `| head`: the child meets the broken pipe too
                return 0
        return len(data)


def _terminal_like(descriptor: int) -> tuple[int, int] | None:
    try:
        size = fcntl.ioctl(descriptor, termios.TIOCGWINSZ, bytes(8))
        ours, theirs = os.openpty()
    except OSError:
        return None
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
    return ours, theirs


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            _wait_for(descriptor, select.POLLOUT, _POLL_SECONDS)


def _wait_for(descriptor: int, event: int, seconds: float) -> bool:
    poll = select.poll()  # select() fails in a caller that has over 1,024 files open
    poll.register(descriptor, event)
    return bool(poll.poll(seconds * 1000))
