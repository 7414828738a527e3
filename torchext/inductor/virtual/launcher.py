"""Starts a worker for each profile, passes their messages on, and turns their failures into errors."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from torchext import settings
from torchext.errors import BuildError, Explained, UsageError
from torchext.inductor.virtual.job import Request, Seat, Worker
from torchext.processes import describe_exit, python_command
from torchext.targets import Profile

OnMessage = Callable[[Profile, Any], None]

_TIMEOUT = 1800.0
_SILENCES_WHILE_BUSY = 8
_SECONDS_TO_EXIT = 10
_LOG_LINES = 12
_ENVIRONMENT = {
    # Whatever the virtual GPU does not answer must not reach a real one.
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    settings.ENABLE: "0",
}


def run_job(
    profiles: Sequence[Profile],
    function: str,
    payload: Any,
    *,
    label: str,
    on_message: OnMessage | None = None,
    env: Mapping[str, str] | None = None,
    parallel: int | None = None,
    preload: Sequence[str] = (),
    timeout: float = _TIMEOUT,
) -> list[Any]:
    """Call `function(payload, worker)` on a virtual GPU of each profile, and return the results in order.

    `function` is "module:name", and `label` names the model in errors. torch and the modules in `preload`
    are imported once, and the workers are forked from there, `parallel` at a time. The first failure
    stops them all. A worker that is silent for `timeout` seconds has hung, unless it is computing.
    """
    if hasattr(Worker, "current"):
        raise UsageError(
            f"the file of {Worker.current.label} starts a build when a worker imports it",
            hint='put that call under `if __name__ == "__main__":`',
        )
    results: list[Any] = []
    pickled = pickle.dumps(payload)
    while len(results) < len(profiles):
        with contextlib.ExitStack() as stack:
            run = _Run(stack, profiles[len(results) :], label, timeout)
            run.start(function, pickled, parallel or len(os.sched_getaffinity(0)), preload, env or {})
            results += run.collect(on_message)
    return results


class _Run:
    """One process that imports torch, and the workers that it forks."""

    def __init__(self, stack: contextlib.ExitStack, profiles: Sequence[Profile], label: str, timeout: float):
        self._stack, self._label, self._timeout = stack, label, timeout
        self._root = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="torchext-", ignore_cleanup_errors=True)
        )
        self._write_ends = stack.enter_context(contextlib.ExitStack())
        self._readers: list[Connection] = []
        self._seats = [Seat(profile, self._pipe(), tempfile.mkdtemp(dir=self._root)) for profile in profiles]
        self._control = self._pipe()
        self._results: dict[int, Any] = {}
        self._pids: dict[int, int] = {}
        self._deadlines: dict[int | None, float] = {}  # None: the start, before any worker runs
        self._silences = Counter[int | None]()
        self._served = len(profiles)

    def _pipe(self) -> int:
        read_end, write_end = os.pipe()
        self._readers.append(self._stack.enter_context(Connection(read_end, writable=False)))
        self._write_ends.callback(os.close, write_end)
        return write_end

    def start(
        self, function: str, payload: bytes, parallel: int, preload: Sequence[str], env: Mapping[str, str]
    ) -> None:
        request = Request(
            function, payload, self._label, tuple(self._seats), parallel,
            tuple(preload), self._control, os.getpid(),
        )  # fmt: skip
        Path(self._root, "request").write_bytes(pickle.dumps(request))
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        with open(f"{self._root}/log", "wb") as log:
            self._process = subprocess.Popen(
                python_command("torchext.inductor.virtual.worker:main", self._root),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, **_ENVIRONMENT, **env},
                pass_fds=[self._control, *(seat.pipe for seat in self._seats)],
                start_new_session=True,
            )
        self._stack.callback(self._stop)
        self._write_ends.close()
        self._deadlines[None] = time.monotonic() + max(self._timeout, _TIMEOUT)

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def collect(self, on_message: OnMessage | None) -> list[Any]:
        """The results of the profiles that this run serves, which are the first ones."""
        *pipes, control = self._readers
        while len(self._results) < self._served:
            first = min(self._deadlines, key=self._deadlines.__getitem__, default=None)
            deadline = self._deadlines.get(first, time.monotonic() + self._timeout)
            ready = wait([r for r in self._readers if not r.closed], max(deadline - time.monotonic(), 0))
            if time.monotonic() >= deadline and (control if first is None else pipes[first]) not in ready:
                self._extend_or_fail(first)
            for index, pipe in enumerate(pipes):
                if pipe in ready:
                    self._read_worker(index, on_message)
            # A worker's last words are read before the news of its exit.
            if ready == [control]:
                self._read_control(control, on_message)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)  # so that it reaps its workers, and they leave no zombies
        return [self._results[index] for index in range(self._served)]

    def _read_worker(self, index: int, on_message: OnMessage | None) -> None:
        try:
            kind, value = self._readers[index].recv()
        except (EOFError, OSError):
            self._readers[index].close()
            return
        if kind == "failure":
            raise _rebuild(value)
        if kind == "result":
            self._results[index] = value
            self._deadlines.pop(index, None)
            return
        if kind == "started":
            self._pids[index] = value
            self._deadlines.pop(None, None)
        elif kind == "message" and on_message:
            on_message(self._seats[index].profile, value)
        self._deadlines[index] = time.monotonic() + self._timeout
        self._silences[index] = 0

    def _read_control(self, control: Connection, on_message: OnMessage | None) -> None:
        try:
            kind, value = control.recv()
        except (EOFError, OSError):
            raise self._failure(None, describe_exit(self._process.wait())) from None
        if kind == "failure":
            raise _rebuild(value)
        if kind == "serving":
            self._served = value
            return
        index, status = value
        while not self._readers[index].closed and self._readers[index].poll():
            self._read_worker(index, on_message)
        if index not in self._results:
            hint = "out of memory? -j 1 runs one worker at a time" if status == -signal.SIGKILL else None
            raise self._failure(index, describe_exit(status), hint)

    def _extend_or_fail(self, index: int | None) -> None:
        """Inductor is silent for as long as one graph takes, so a worker that computes gets more time."""
        pid = self._process.pid if index is None else self._pids[index]
        self._silences[index] += 1
        if self._silences[index] < _SILENCES_WHILE_BUSY and _is_running(pid):
            self._deadlines[index] = time.monotonic() + self._timeout
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
            time.sleep(1)  # for faulthandler to write the stack
        raise self._failure(index, f"hung (no progress for {self._silences[index] * self._timeout:g} s)")

    def _failure(self, index: int | None, what: str, hint: str | None = None) -> BuildError:
        seats = self._seats if index is None else [self._seats[index]]
        log = Path(f"{self._root}/log" if index is None else seats[0].log)
        names = ", ".join(seat.profile.name for seat in seats)
        text = log.read_text(errors="replace") if log.exists() else ""
        return BuildError(f"the virtual {names} {what} on {self._label}", evidence=_excerpt(text), hint=hint)


def _is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "R"
    return False


def _excerpt(log: str) -> list[str]:
    """The end of a log, or the start of a stack from faulthandler, whose innermost frame comes first."""
    lines = [line[:200] for line in log.splitlines() if line.strip()]
    stacks = [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]
    start = max(stacks[-1] - _LOG_LINES // 3, 0) if stacks else max(len(lines) - _LOG_LINES, 0)
    return [line for line in lines[start : start + _LOG_LINES] if not line.startswith("Extension modules")]


def _rebuild(failure: tuple[type[Explained], str, tuple[str, ...], str | None]) -> Explained:
    kind, message, evidence, hint = failure
    return kind(message, evidence=evidence, hint=hint)
