"""Processes that build slices. LLVM ends its process on an error, so a crash costs one slice and no more."""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from torchext import settings
from torchext.compiler.toolchain import excerpt
from torchext.errors import BuildError, TorchextError
from torchext.processes import describe_exit, python_command

_T = TypeVar("_T")
_SECONDS_A_CALL = 3600


class Workers(Protocol):
    """Runs module-level functions elsewhere, for up to `count` threads at once."""

    count: int

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T: ...

    def close(self) -> None: ...


def usable_cores() -> int:
    """The affinity mask, or a container's CPU quota where that is less."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, max(1, -(-quota // period)))
    return cores


class LocalWorkers:
    """A process is started when a call finds none idle, so a build that only hits starts none."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._all: list[_Worker] | None = []

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        with self._lock:
            if self._all is None:
                raise BuildError("the build was stopped")
            if not self._idle:
                self._all.append(_Worker())
            worker = self._idle.pop() if self._idle else self._all[-1]
        try:
            result: _T = worker.call(function, arguments)
            return result
        finally:
            with self._lock:
                if worker.alive:
                    self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            workers, self._all = self._all or [], None
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(f"{__name__}:serve"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            # A worker is one core's worth of work, and must not serve its own compiles.
            env={
                **os.environ,
                settings.ENABLE: "0",
                "MLIR_DISABLE_MULTITHREADING": "1",
                "OMP_NUM_THREADS": "1",
            },
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        self._output.truncate(0)
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            waiting = select.poll()
            waiting.register(replies, select.POLLIN)
            if not waiting.poll(1000 * _SECONDS_A_CALL):
                self.stop()
                raise BuildError(f"the compiler did not finish in {_SECONDS_A_CALL} s")
            succeeded, outcome = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise BuildError(
                f"the compiler {describe_exit(self._process.wait())}", evidence=self._said()
            ) from None
        if succeeded:
            return outcome
        raise outcome if isinstance(outcome, TorchextError) else BuildError(outcome, evidence=self._said())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._output):
            with suppress(OSError):
                file.close()  # type: ignore[union-attr]

    def _said(self) -> list[str]:
        self._output.seek(0)
        said = self._output.read().decode(errors="replace")
        return excerpt("\n".join(line for line in said.splitlines() if "error" in line.lower()) or said)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = (True, function(*arguments))
            except Exception as error:
                described = f"Triton failed with {type(error).__name__}: {error}"
                reply = (False, error if isinstance(error, TorchextError) else described)
            pickle.dump(reply, replies)
            replies.flush()
