"""Runs a compiler or its like, from its input to its output."""

import functools
import io
import os
import re
import socket
import struct
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from torchext.errors import BuildError
from torchext.files import open_memory_file
from torchext.processes.supervision import describe_exit, failure, fill_standard_streams, supervised

# clang would take flags from these, and the same inputs would no longer give the same code.
_HIDDEN_VARIABLES = ("CCC_OVERRIDE_OPTIONS", "OFFLOAD_BUNDLER_COMPRESS")
_FORKS = Path(__file__).with_name("libtorchext_forks.so")
_thread = threading.local()

Outcome = tuple[int, bytes, bytes]  # the exit status, the output and the errors


class _Loaded:
    """An LLVM tool that waits before its `main`, and forks for each command: see csrc/processes/forks.c."""

    def __init__(self, program: str, owner: ExitStack) -> None:
        self._program, self._resources = program, owner.enter_context(ExitStack())
        self._socket: socket.socket | None = None

    def run(self, command: Sequence[str], stdin: bytes, seconds: float) -> Outcome | None:
        """None if the tool cannot be run in this way, now or later. It must then start as usual."""
        try:
            connection = self._socket or self._start(seconds)
            for stream, data in zip(self._streams, (stdin, b"", b""), strict=True):
                stream.truncate(0)
                if os.pwrite(stream.fileno(), data, 0) < len(data):
                    raise OSError("a limit on the size of files")
                stream.seek(0)
            connection.settimeout(seconds)
            connection.send(b"".join(os.fsencode(word) + b"\0" for word in command), socket.MSG_NOSIGNAL)
            [status] = struct.unpack("i", connection.recv(4))
        except (OSError, ValueError, struct.error) as error:  # ValueError once it is closed
            self._resources.close()
            if isinstance(error, TimeoutError):
                raise
            return None
        _, output, said = self._streams
        output.seek(0), said.seek(0)
        return os.waitstatus_to_exitcode(status), output.read(), said.read()

    def _start(self, seconds: float) -> socket.socket:
        fill_standard_streams()
        own = self._resources.enter_context
        self._socket, theirs = map(own, socket.socketpair(type=socket.SOCK_SEQPACKET))
        self._streams = [own(io.FileIO(open_memory_file(b"")[0], "r+")) for _ in range(3)]
        streams = dict(zip(("stdin", "stdout", "stderr"), self._streams, strict=True))
        # LD_PRELOAD cannot hold a path with a space. Symbols that are bound late would be bound in each fork.
        with theirs, _FORKS.open("rb") as library:
            preload = f"{os.environ.get('LD_PRELOAD', '')} /proc/self/fd/{library.fileno()}"
            environ = _environ(LD_PRELOAD=preload, LD_BIND_NOW="1", _TORCHEXT_FORKS=str(theirs.fileno()))
            kept = [theirs.fileno(), library.fileno()]
            own(supervised([self._program, "--version"], kept, env=environ, **streams))
        self._socket.settimeout(seconds)
        struct.unpack("i", self._socket.recv(4))
        return self._socket


def keep_tools_loaded(until: ExitStack | None = None) -> None:
    """From now on this thread loads each LLVM tool once. They end with `until`, or with this process."""
    _thread.tool = functools.cache(lambda program: _Loaded(program, until or ExitStack()))


def run_tool(
    command: Sequence[str], stdin: bytes, label: str, seconds: float = 1800, **variables: str
) -> bytes:
    try:
        is_kept = hasattr(_thread, "tool") and not variables
        outcome = _thread.tool(command[0]).run(command, stdin, seconds) if is_kept else None
        status, output, said = outcome or _started(command, stdin, seconds, variables)
    except (subprocess.TimeoutExpired, TimeoutError):
        raise BuildError(f"{label} did not finish in {seconds:.0f} s") from None
    except OSError as error:
        raise BuildError(f"{label} cannot be started: {error.strerror}") from None
    if status:
        message = re.split(r"PLEASE submit|Stack dump", said.decode(errors="replace"))[0]
        raise failure(f"{label} {describe_exit(status)}", first_lines(message), status)
    return output


def _started(command: Sequence[str], stdin: bytes, seconds: float, variables: Mapping[str, str]) -> Outcome:
    pipe = subprocess.PIPE
    with supervised(command, env=_environ(**variables), stdin=pipe, stdout=pipe, stderr=pipe) as tool:
        output, said = tool.communicate(stdin, seconds)
    return tool.returncode, output, said


def _environ(**variables: str) -> dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES} | variables
    return environ | {"LLVM_DISABLE_SYMBOLIZATION": "1"}  # a crash would spend seconds on its stack trace


def first_lines(output: str) -> list[str]:
    return [*dict.fromkeys(line[:240] for line in output.splitlines() if line.strip(" ^~|"))][:6]
