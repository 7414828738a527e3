"""Which addresses a command may reach: its own sockets, and those that the user allows."""

import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchext.processes.family import descendants
from torchext.sandbox.access import Access, Ip, Refusal, endpoint, ip_of

_DNS = 53
_LISTENING = "0A"
_SECONDS_A_NAME_HOLDS = 10


class Reached(NamedTuple):
    """What was refused is open after all, as a server of the command's is once it has started."""

    allow: str


class Network:
    """`root` holds the command's unix sockets, and in `keepers` a file named for each of this build's."""

    def __init__(self, access: Access, root: Path, tell: Callable[[object], None]) -> None:
        self.access, self._root, self.tell = access, root, tell
        self._own: set[str] = set()  # sockets, as /proc names them
        self._refused: set[str] = set()
        self._names: dict[Ip, list[str]] = {}  # that have led to each address, the latest first
        self._looking: dict[int, str] = {}  # the name that a thread is looking up
        self._resolved = -float("inf")

    def hear_of_look_up(self, thread: int, text: str, program: str) -> None:
        """From `getaddrinfo` in csrc/sandbox."""
        stage, name, service, *found = text.split("\n")
        if stage == "?":
            self._looking[thread] = name
            return
        self._looking.pop(thread, None)
        self._learn(name, found)
        # A machine may have no IPv6 address for localhost, and that is none of our doing.
        if name not in ("", "localhost") and not (found or self.access.allows(name) or ip_of(name)):
            port = int(service) if service.isdecimal() else None
            self.settle(False, endpoint(name, port), program)

    def admits_socket(self, thread: int, name: str, program: str) -> bool:
        """A unix socket, by its real path or by @ and its abstract name."""
        if thread in self._looking:  # libc asks nscd and its like
            return self.access.allows(self._looking[thread]) or self.access.allows(name)
        if name.startswith("@"):
            rows = (line.split(None, 7) for line in _lines("unix"))
            is_own = self._are_own([row[6] for row in rows if row[7:] == [name] and row[5] == "01"])
        else:
            is_own = Path(name).is_relative_to(self._root)
        return self.settle(is_own or self.access.allows(name), name, program)

    def admits(self, thread: int, protocol: str, ip: Ip, port: int, program: str) -> bool:
        if thread in self._looking:  # libc asks a name server, and tries each answer's route
            return self.access.allows(self._looking[thread]) or port != _DNS
        if (not port and ip.is_loopback) or self.is_own(protocol, ip, port) or self._is_allowed(ip, port):
            return self.settle(True, self._label(ip, port), program)
        if port == _DNS and str(ip) in _name_servers():  # a static program looks names up itself
            if is_needed := any(rule.is_name for rule in self.access.hosts):
                return is_needed
            self.tell(Refusal("the look-up of a host's name", "HOST", program))
            return False
        label, plain = self._label(ip, port), endpoint(str(ip), port)
        is_vacant = ip.is_loopback and not any(_bound(protocol, port))
        return self.settle(False, label, program, "" if label == plain else f" ({plain})", is_vacant)

    def settle(
        self, is_admitted: bool, address: str, program: str, remark: str = "", is_vacant: bool = False
    ) -> bool:
        if not is_admitted:
            self._refused.add(address)
            self.tell(Refusal(address + remark, address, program, is_vacant))
        elif address in self._refused:
            self._refused.discard(address)
            self.tell(Reached(address))
        return is_admitted

    def is_own(self, protocol: str, ip: Ip, port: int) -> bool:
        """Whether only sockets of the command's can get what is sent there."""
        ip = ip_of("127.0.0.1" if ip.version == 4 else "::1") or ip if ip.is_unspecified else ip
        bound = list(_bound(protocol, port))
        if exact := [inode for address, inode in bound if address == ip]:
            return self._are_own(exact)
        return self._are_own([inode for address, inode in bound if address.is_unspecified]) and _is_here(ip)

    def _are_own(self, inodes: list[str]) -> bool:
        wanted = {f"socket:[{inode}]" for inode in inodes}
        if not wanted <= self._own:
            keepers = set(map(int, os.listdir(self._root / "keepers")))
            self._own |= {link for pid in keepers | descendants(keepers) for link in _open_files(pid)}
        return bool(wanted) and wanted <= self._own

    def _is_allowed(self, ip: Ip, port: int) -> bool:
        def is_known() -> bool:
            return any(self.access.allows(host, port) for host in (str(ip), *self._names.get(ip, ())))

        if not is_known() and time.monotonic() > self._resolved + _SECONDS_A_NAME_HOLDS:
            for name in {rule.host for rule in self.access.hosts if rule.is_name and "*" not in rule.host}:
                with suppress(OSError, UnicodeError):
                    found = [str(each[4][0]) for each in socket.getaddrinfo(name, None)]
                    self._learn(name, found)
            self._resolved = time.monotonic()
        return is_known()

    def _learn(self, name: str, addresses: list[str]) -> None:
        for ip in filter(None, map(ip_of, addresses if name else ())):
            self._names[ip] = list(dict.fromkeys([name, *self._names.get(ip, ())]))

    def _label(self, ip: Ip, port: int) -> str:
        return endpoint(self._names.get(ip, [str(ip)])[0], port)


def _lines(table: str) -> Iterator[str]:
    with suppress(FileNotFoundError), open(f"/proc/net/{table}", errors="surrogateescape") as file:
        next(file)
        yield from (line.rstrip("\n") for line in file)


def _bound(protocol: str, port: int) -> Iterator[tuple[Ip, str]]:
    """The address and the inode of each socket that waits on that port."""
    for table in (protocol, f"{protocol}6"):
        for row in map(str.split, _lines(table)):
            if protocol == "tcp" and row[3] != _LISTENING:
                break  # those come first, and a busy machine has many others
            address, number = row[1].split(":")
            words = struct.unpack(f">{len(address) // 8}I", bytes.fromhex(address))
            if int(number, 16) == port and (ip := ip_of(struct.pack(f"={len(words)}I", *words))):
                yield ip, row[9]


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")


def _is_here(ip: Ip) -> bool:
    """The route to an address of this machine's starts from that address. Nothing is sent."""
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(ip), 0))
        return ip.is_loopback or ip_of(probe.getsockname()[0]) == ip
    return False


def _name_servers() -> list[str]:
    with suppress(OSError):
        return Path("/etc/resolv.conf").read_text(errors="replace").split()
    return []
