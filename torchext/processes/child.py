"""A Python process that runs functions for its parent.

They talk over a `multiprocessing` connection. The parent sends `(function, arguments)`. The child answers
with any number of `("message", value)`, then `("result", value)`, `("error", ours)` or `("raised", text)`.
Unlike multiprocessing's own processes, it does not run the user's main module again.
"""

import faulthandler
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Pipe
from typing import Any, NoReturn, TypeVar, cast

from torchext import errors, settings
from torchext.errors import BuildError, Explained
from torchext.files import memory_file
from torchext.processes.scratch import Scratch
from torchext.processes.supervision import (
    Raised,
    Silence,
    describe_exit,
    failure,
    fill_standard_streams,
    state_of,
    supervised,
)

_T = TypeVar("_T")
_LINES_SHOWN = 12
_PYTHON_STACK = re.compile(r"(?<!C stack trace) \(most recent call first\):$")
# For a Python that may not have torchext. A checkout in its directory must not stand in for a package.
_ANSWERING = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import multiprocessing.connection, os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def answer(value, parent=multiprocessing.connection.Connection(int(sys.argv.pop()))):
    parent.send(("result", value))
    os._exit(0)
"""

_parent: Connection
_sending, _asking = threading.Lock(), threading.Lock()
_home: str | None = None  # where to connect before the next message


def last_words(output: str) -> list[str]:
    """The end of a log, or the start of a stack from faulthandler, whose innermost frame comes first."""
    lines = [line[:200] for line in output.splitlines() if line.strip()]
    stacks = [at for at, line in enumerate(lines) if _PYTHON_STACK.search(line)]
    start = max(stacks[-1] - _LINES_SHOWN // 3 if stacks else len(lines) - _LINES_SHOWN, 0)
    return [line for line in lines[start : start + _LINES_SHOWN] if not line.startswith("Extension modules")]


def python_running(module: str, function: str) -> list[str]:
    """A command that calls it on this import path, with any further words as its arguments."""
    path = [*map(str, sys.path)]
    code = (
        f"import sys; sys.path[:] = {path!a}; from {module} import {function} as main; words = sys.argv[1:]"
    )
    return [sys.executable, "-c", f"{code}; del sys.argv[1:]; main(*words)"]


class Child:
    """Start it in one of two ways. If it dies or hangs, a BuildError has `label` and its output."""

    def __init__(self, label: str, quote: Callable[[str], list[str]] = last_words) -> None:
        fill_standard_streams()
        self.label, self._quote = label, quote
        self._resources, self._turn = ExitStack(), threading.Lock()
        self._connection, self._theirs = map(self._resources.enter_context, Pipe())
        with memory_file(b"") as path:
            self._output = self._resources.enter_context(path.open("a+b", 0))
        self._reap: Callable[[], int]
        self.pid, self.is_alive = 0, False

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def start(self, variables: Mapping[str, str | None] = {}, *, scratch: bool = True) -> "Child":
        """On this import path, outside the hook and the job. `scratch` is a TMPDIR that goes with it."""
        # Within a command that is being built, it stays in that command's sandbox.
        environ = {
            name: value for name, value in os.environ.items() if not re.match("_TORCHEXT_(?!LAYERS)", name)
        }
        if scratch:
            self._resources.callback((directory := Scratch()).close)
            environ["TMPDIR"] = str(directory.path)
        chosen = {**environ, settings.ENABLE: "0", **variables}
        command = python_running(__name__, "serve")
        return self._start(command, {name: value for name, value in chosen.items() if value is not None})

    def start_script(self, python: str, script: str, *arguments: str) -> "Child":
        """In any Python. The script passes its result to `answer`, for `result` to return."""
        return self._start([python, "-c", _ANSWERING + script, *arguments], os.environ)

    def _start(self, command: list[str], environ: Mapping[str, str]) -> "Child":
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
        with self._theirs:
            theirs = self._theirs.fileno()
            child = supervised([*command, str(theirs)], [theirs], env=environ, **streams)
            try:
                process = self._resources.enter_context(child)
            except OSError as error:
                self.close()
                raise BuildError(f"{self.label} cannot be started: {error.strerror}") from None
        self.pid, self._reap, self.is_alive = process.pid, process.wait, True
        return self

    def kill(self) -> None:
        """Any thread may call this. A call that is under way then fails."""
        with suppress(ProcessLookupError):
            if self.is_alive:
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._resources:
            if self.is_alive:
                self.kill()
                self._wait()

    def _wait(self) -> int:
        self.is_alive = False
        return self._reap()

    def call(self, function: Callable[..., _T], *arguments: Any, **waiting: Any) -> _T:
        """Its result, or its error where that is one of ours. `waiting` is as for `result`."""
        with self._turn:
            with suppress(ConnectionError):  # `result` tells how it died
                self._connection.send((function, arguments))
            try:
                return cast(_T, self.result(**waiting))
            finally:
                os.truncate(self._output.fileno(), 0)

    def result(
        self, on_message: Callable[[Any], object] = id, silent: float = math.inf, total: float = math.inf
    ) -> Any:
        """`silent` is the seconds allowed between messages, as for `Silence`."""
        deadline = time.monotonic() + total
        while True:
            kind, value = self._receive(silent, total, deadline)
            if kind == "result":
                return value
            if kind != "message":
                raise value if kind == "error" else self._failure(f"failed with {value}", cause=value)
            on_message(value)

    def _receive(self, silent: float, total: float, deadline: float) -> Any:
        silence = Silence(silent)
        with suppress(EOFError, OSError):
            while time.monotonic() < deadline:
                state = state_of(self.pid)  # a fork of its own may keep the connection open
                if self._connection.poll(0 if state == "Z" else min(silent, 0.5)):
                    return self._connection.recv()
                if state == "Z":
                    raise EOFError
                if how := silence.hang(self.pid):
                    raise self._hung(how)
            raise self._hung(f"did not finish in {total:g} s")
        raise self._failure(describe_exit(status := self._wait()), status)

    def _hung(self, how: str) -> BuildError:
        os.kill(self.pid, signal.SIGUSR1)
        time.sleep(0.5)  # for faulthandler to write the stack
        self.kill()
        self._wait()
        return self._failure(how)

    def _failure(self, how: str, status: int = 0, cause: Raised | None = None) -> BuildError:
        self._output.seek(0)
        output = self._quote(self._output.read().decode(errors="replace"))
        return failure(f"{self.label} {how}", output, status, cause)


def send(message: Any) -> None:
    """In a child, from any thread: hands `message` to the caller's `on_message`. It is a sign of life."""
    global _parent, _home
    with _sending:
        if _home:
            _parent, _home = Client(_home), None
        _parent.send(("message", message))


def ask(question: Any) -> Any:
    """Sends it, and waits for the listener's answer."""
    with _asking:
        send(question)
        return _parent.recv()


def report_to(address: str) -> None:
    """For a process that a user's command started. It sends to a socket, and so does each of its forks."""

    def start_anew() -> None:
        global _home, _sending, _asking
        _home, _sending, _asking = address, threading.Lock(), threading.Lock()

    start_anew()
    os.register_at_fork(after_in_child=start_anew)


def serve(descriptor: int | str) -> NoReturn:
    """A child's main function. It leaves without finalizers."""
    global _parent
    _parent = Connection(int(descriptor))
    os.set_inheritable(_parent.fileno(), False)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    try:
        while True:
            reply = _answer(*_parent.recv())
            with _sending:
                _parent.send(reply)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def portable(error: Explained) -> Explained:
    """As a class that the parent can load without importing torch."""
    kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
    return cast(Explained, kind(error.message, evidence=error.evidence, hint=error.hint))


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "result", function(*arguments)
    except Explained as error:
        return "error", portable(error)
    except Exception as error:
        return "raised", Raised(type(error).__name__, str(error))
