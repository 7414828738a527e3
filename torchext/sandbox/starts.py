"""For the gate: the keeper hears of each program that the command starts, and tells of those that compile."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from torchext.processes.family import lineage
from torchext.sandbox.programs import IN_A_MODULES_BUILD, compile_in

_WORKING_DIRECTORY = -100  # AT_FDCWD
_STEP = 256  # it divides a page, so no read passes the end of one


class Unseen(NamedTuple):
    """Some of the command's programs were not looked at."""

    text: str


class Starts:
    """`layer` holds the files that the command has written."""

    def __init__(self, layer: Path, tell: Callable[[object], None]) -> None:
        self._layer, self._tell = layer, tell
        self._compilers: set[tuple[int, bytes]] = set()

    def hear(self, name: str, thread: int, arguments: Sequence[int]) -> None:
        """Of an execve or an execveat, which goes on whatever is found."""
        [descriptor] = struct.unpack("i4x", struct.pack("Q", arguments[0]))
        descriptor, path, vector, environ = (
            (descriptor, *arguments[1:4]) if name == "execveat" else (_WORKING_DIRECTORY, *arguments[:3])
        )

        def find(name: str) -> Path:
            named = Path(os.readlink(f"/proc/{thread}/cwd"), name)
            return (
                written
                if (written := Path(os.path.normpath(f"{self._layer}/new/{named}"))).exists()
                else named
            )

        try:
            with open(f"/proc/{thread}/mem", "rb", 0) as memory:
                program, *words = (
                    _text(memory.fileno(), at) for at in (path, *_pointers(memory.fileno(), vector))
                )
                if descriptor != _WORKING_DIRECTORY:
                    program = os.path.normpath(Path(os.readlink(f"/proc/{thread}/fd/{descriptor}"), program))
                found = compile_in(program, words[1:], find)
                variables = (_text(memory.fileno(), at) for at in _pointers(memory.fileno(), environ))
                if found and any(each.startswith(f"{IN_A_MODULES_BUILD}=") for each in variables):
                    return
        except PermissionError:
            self._tell(Unseen("a process hid the programs that it started, which may be compilers"))
        except (OSError, ValueError, OverflowError):
            pass  # it has ended, or the kernel will refuse the call
        else:
            # A compiler's stages are part of it, and so is its next try along PATH.
            if found and (line := [*_lineage(thread)]) and self._compilers.isdisjoint(line):
                self._compilers.add(line[0])
                self._tell(found)


def _pointers(memory: int, address: int) -> Iterator[int]:
    return takewhile(
        bool, (address and struct.unpack("P", os.pread(memory, 8, at))[0] for at in count(address, 8))
    )


def _text(memory: int, address: int) -> str:
    data = b""
    while b"\0" not in data[-_STEP:]:
        at = address + len(data)
        data += os.pread(memory, _STEP - at % _STEP, at) or b"\0"
    return os.fsdecode(data.partition(b"\0")[0])


def _lineage(pid: int) -> Iterator[tuple[int, bytes]]:
    """It and its ancestors, each with the time of its start, since numbers are used again."""
    with suppress(OSError):
        yield from ((each, fields[19]) for each, fields in lineage(pid))
