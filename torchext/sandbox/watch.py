"""Answers for each call that could reach beyond the command (csrc/sandbox/watch.c)."""

import ctypes
import errno
import os
import re
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from torchext.processes import process_fields
from torchext.processes.family import everyone, lineage
from torchext.sandbox.access import Refusal, ip_of
from torchext.sandbox.network import Network
from torchext.sandbox.starts import Starts
from torchext.sandbox.system_v import Objects

_MESSAGE_HEADER = 64  # the size of an mmsghdr, which starts with an address and its length
_WHICH_IS_A_PROCESS = {"setpriority": 0, "ioprio_set": 1}


class Watch:
    """An answer is None to let the call go on, or else its result, which is minus an errno for a failure."""

    def __init__(self, network: Network, starts: Starts | None) -> None:
        self._network, self.starts, self.objects = network, starts, Objects()

    def serve(self, library: ctypes.CDLL, listener: int) -> NoReturn:
        library.torchext_hear.restype = ctypes.c_char_p
        call = (ctypes.c_uint64 * 8)()
        while True:
            if name := library.torchext_hear(listener, call):
                try:
                    result = self._answer(name.decode(), call[1], call[2:])
                except Exception as error:  # what cannot be looked at is refused
                    result = -(getattr(error, "errno", None) or errno.EINVAL)
                library.torchext_answer(listener, call, result is None, result or 0)

    def _answer(self, name: str, thread: int, arguments: Sequence[int]) -> int | None:
        if self.starts and name.startswith("exec"):
            self.starts.hear(name, thread, arguments)
            return None
        if name.startswith(("shm", "sem", "msg")):
            return self.objects.answer(name, arguments)
        first, second = (ctypes.c_int(each).value for each in arguments[:2])
        if name == "connect" and first == -1:
            if (text := os.fsdecode(_read(thread, *arguments[1:3]))) != "!":
                self._network.hear_of_look_up(thread, text, _program(thread))
            return 0
        if name == "connect" or name.startswith("send"):
            addresses = [] if self._network.access.is_open else _addresses(name, thread, arguments)
            return next(filter(None, (self._reach(thread, first, each) for each in addresses)), None)
        if name == "pidfd_send_signal":
            return self._touch(thread, _process_behind(thread, first))
        if name in _WHICH_IS_A_PROCESS:
            return self._touch(thread, second or thread if first == _WHICH_IS_A_PROCESS[name] else -1)
        if name == "kill":
            return self._touch(thread, first or -int(process_fields(thread)[2]))
        return self._touch(thread, (second if name == "ptrace" else first) or thread)

    def _reach(self, thread: int, descriptor: int, address: bytes) -> int | None:
        family, program = struct.unpack_from("H", address)[0], _program(thread)
        protocol = os.getxattr(f"/proc/{thread}/fd/{descriptor}", "system.sockprotoname")[:3].decode().lower()
        if family == socket.AF_UNIX:
            name = os.fsdecode(address[2:])
            if name.startswith("\0"):
                name = name.replace("\0", "@")
            else:
                name = re.sub("^/proc/self/", f"/proc/{thread}/", name.partition("\0")[0])
                name = os.path.realpath(os.path.join(f"/proc/{thread}/cwd", name), strict=True)
            is_admitted = self._network.admits_socket(thread, name, program)
        elif ip := ip_of({socket.AF_INET: address[4:8], socket.AF_INET6: address[8:24]}.get(family, b"")):
            is_admitted = self._network.admits(
                thread, protocol, ip, int.from_bytes(address[2:4], "big"), program
            )
        else:  # the one undoes a connect, and the other asks the kernel
            is_admitted = family in (socket.AF_UNSPEC, socket.AF_NETLINK)
        return None if is_admitted else -errno.ECONNREFUSED

    def _touch(self, thread: int, target: int) -> int | None:
        """`target` is as for `kill`. Another's process is to the command as another user's would be."""
        if target > 0:
            targets = [target]
        else:
            targets = [pid for pid, fields in everyone() if target in (-1, -int(fields[2]))]
        if (other := next((pid for pid in targets if not _is_own(pid)), None)) is None:
            return None
        what = f"process {other} ({_program(other)}), which it did not start"
        self._network.tell(Refusal(what, None, _program(thread)))
        return -errno.EPERM


def _read(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", 0) as memory:
        return os.pread(memory.fileno(), min(size & 0xFFFFFFFF, 1 << 16), address)


def _addresses(name: str, thread: int, arguments: Sequence[int]) -> list[bytes]:
    if name in ("connect", "sendto"):
        places = [arguments[1:3] if name == "connect" else arguments[4:6]]
    else:
        count = min(arguments[2] & 0xFFFFFFFF, 1024) if name == "sendmmsg" else 1
        headers = (_read(thread, arguments[1] + at * _MESSAGE_HEADER, 12) for at in range(count))
        places = [struct.unpack("PI", header) for header in headers]
    return [_read(thread, address, size) for address, size in places if address and size]


def _process_behind(thread: int, descriptor: int) -> int:
    """A pidfd, or an open directory of /proc."""
    text = Path(f"/proc/{thread}/fdinfo/{descriptor}").read_text() + os.readlink(
        f"/proc/{thread}/fd/{descriptor}"
    )
    if found := re.search(r"(?:\nPid:\t|\n/proc/)(\d+)", text):
        return int(found[1])
    raise ProcessLookupError(errno.ESRCH, "it has ended")


def _is_own(pid: int) -> bool:
    """One that has ended counts, so that the kernel says what it would."""
    for _ in range(3):  # an ancestor may end meanwhile
        with suppress(OSError):
            *_, (_, eldest) = lineage(pid)
            return int(eldest[1]) != 0
    return not os.path.exists(f"/proc/{pid}/stat")


def _program(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""
