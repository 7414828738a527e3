"""The process behind `run_job`: it imports torch once and forks a worker for each profile."""

import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import pkgutil
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from torchext import errors
from torchext.errors import BuildError, Explained, UnsupportedError
from torchext.inductor.virtual import gpu
from torchext.inductor.virtual.failures import describe, explained_cause
from torchext.inductor.virtual.job import Request, Seat, Worker

_PR_SET_PDEATHSIG = 1
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compiler keeps most of what it makes


def main() -> NoReturn:
    root = sys.argv.pop()
    request: Request = pickle.loads(Path(root, "request").read_bytes())
    _die_with(request.caller)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    control = Connection(request.pipe, readable=False)
    try:
        seats = _prepare(request, root)
    except BaseException as error:
        names = ", ".join(seat.profile.name for seat in request.seats)
        control.send(("failure", _unavailable(error, names, request.label)))
        _exit(1)
    control.send(("serving", len(seats)))

    running: dict[int, int] = {}

    def reap() -> None:
        pid, status = os.wait()
        if pid in running:
            control.send(("exited", (running.pop(pid), os.waitstatus_to_exitcode(status))))

    parent = os.getpid()
    for index, seat in enumerate(seats):
        while len(running) >= request.parallel:
            reap()
        if (pid := os.fork()) == 0:
            control.close()
            _die_with(parent)
            _work(request, seat)
        running[pid] = index
    while running:
        reap()
    _exit(0)


def _prepare(request: Request, root: str) -> tuple[Seat, ...]:
    """Do what the workers share, and return the seats that can be forked from this process."""
    gc.disable()  # importing torch makes millions of objects and almost no garbage
    _use_directory(root)
    Worker.current = Worker(request.seats[0].profile, request.label, lambda kind, value: None)
    gpu.install(Worker.current.profile)
    for module in request.preload:
        importlib.import_module(module)
    gc.freeze()  # keeps the collector from copying every page into each fork
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    gc.enable()
    return request.seats[:1] if gpu.profile_was_read() else request.seats


def _work(request: Request, seat: Seat) -> NoReturn:
    pipe = Connection(seat.pipe, readable=False)
    try:
        with open(seat.log, "wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        pipe.send(("started", os.getpid()))
        _use_directory(seat.directory)
        pipe.send(_outcome(request, seat, lambda kind, value: pipe.send((kind, value))))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        _exit(1)
    _exit(0)


def _outcome(request: Request, seat: Seat, post: Callable[[str, Any], None]) -> tuple[str, Any]:
    worker = Worker.current = Worker(seat.profile, request.label, post)
    try:
        gpu.activate(seat.profile)
    except Exception as error:
        return "failure", _unavailable(error, seat.profile.name, request.label)
    try:
        return "result", pkgutil.resolve_name(request.function)(pickle.loads(request.payload), worker)
    except BaseException as error:
        message = f"{request.label} failed on the virtual {seat.profile.name}"
        known = explained_cause(error) or BuildError(message, evidence=describe(error))
        return "failure", _portable(known)


def _unavailable(error: BaseException, names: str, label: str) -> tuple[Any, ...]:
    message = f"cannot set up a virtual {names} for {label}"
    if isinstance(error, Explained):
        return _portable(
            UnsupportedError(message, evidence=[error.message, *error.evidence], hint=error.hint)
        )
    hint = "use a torch and Triton release that this torchext supports"
    return _portable(UnsupportedError(message, evidence=describe(error), hint=hint))


def _portable(error: Explained) -> tuple[Any, ...]:
    """An error as plain data. Its class is one that the caller can load without importing torch."""
    kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
    return kind, error.message, error.evidence, error.hint


def _use_directory(directory: str) -> None:
    """A warm Inductor or Triton cache would hide kernels from the job."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{directory}/inductor"
    os.environ["TRITON_CACHE_DIR"] = f"{directory}/triton"


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        _exit(1)


def _exit(status: int) -> NoReturn:
    """Leave without finalizers: they belong to the process before the fork, and would look for a GPU."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
