"""What the user lets a build reach: the values of --allow-host, and how a refusal is told."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

from torchext.errors import UsageError
from torchext.redaction import redact_url

Ip = IPv4Address | IPv6Address
Hosts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
# They would start the command somewhere that has neither the virtual GPU nor the sandbox.
LAUNCHERS = (
    *("srun", "sbatch", "salloc", "mpirun", "mpiexec", "flux", "qsub", "bsub", "ssh", "pdsh"),
    *("docker", "podman", "apptainer", "singularity", "enroot", "kubectl"),
)
ADVICE = "in the nodes' image, build the command that each rank runs, with --nnodes and --nproc-per-node"
_HOST = re.compile(r"(?:\[(?P<v6>.+)\]|(?P<host>[\w.*-]*))(?::(?P<port>[0-9]{1,5}))?")
_URL = re.compile(r"(?!s3:|gs:)[a-z][a-z0-9+]*://(?:[^/]*@)?([^/?#]+).*")  # a bucket's name is no host


@dataclass(frozen=True)
class Refusal:
    what: str
    allow: str | None  # the value of --allow-host that would open it
    program: str = ""  # that tried
    is_vacant: bool = False  # nothing listened there, so the connection would have failed anyway

    @property
    def cure(self) -> str | None:
        if self.program in LAUNCHERS:
            return f"{self.program} would leave this machine's virtual GPU; {ADVICE}"
        first = "nothing listens there; once something does, " if self.is_vacant else ""
        return self.allow and f"{first}--allow-host {shlex.quote(self.allow)} lets it read and write there"

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.what, self.cure]))


class Rule(NamedTuple):
    host: str  # a name, which may have a *; an address or a network; or a unix socket
    port: int | None = None

    @property
    def is_name(self) -> bool:
        return self.host[0] not in "/@" and "/" not in self.host and ip_of(self.host) is None

    def covers(self, host: str) -> bool:
        if self.host[0] in "/@":
            return host == self.host
        if self.is_name:
            return fnmatchcase(host.lower().rstrip("."), self.host)
        return (ip := ip_of(host)) is not None and ip in ip_network(self.host, strict=False)


@dataclass(frozen=True)
class Access:
    """It is this machine's choice, so no pack records it."""

    hosts: tuple[Rule, ...] = ()
    is_open: bool = False  # the whole network
    allow_writes: bool = False
    log: str | os.PathLike[str] | None = None

    @classmethod
    def parse(
        cls,
        allow_host: Hosts | None = None,
        allow_writes: bool = False,
        log: str | os.PathLike[str] | None = None,
    ) -> "Access":
        given = [allow_host] if isinstance(allow_host, str | os.PathLike) else allow_host or []
        texts = [part.strip() for each in given for part in re.split(r",(?![^/]*@\w)", str(each))]
        rules = tuple(_rule(text) for text in texts if text.lower() != "all")
        return cls(rules, len(rules) < len(texts), bool(allow_writes), log)

    def allows(self, host: str, port: int | None = None) -> bool:
        """With no port, whether it allows any."""
        return self.is_open or any(
            rule.covers(host) and (port is None or rule.port in (None, port)) for rule in self.hosts
        )


def ip_of(text: str | bytes) -> Ip | None:
    with suppress(ValueError):
        return getattr(ip := ip_address(text), "ipv4_mapped", None) or ip
    return None


def endpoint(host: str, port: int | None) -> str:
    return f"{f'[{host}]' if ':' in host else host}:{port}" if port else host


def _rule(text: str) -> Rule:
    if text.startswith("@") and text[1:]:
        return Rule(text)
    with suppress(ValueError):
        return Rule(str(ip_network(text, strict=False)) if "/" in text else str(ip_address(text)))
    path = os.path.expanduser(re.sub("^unix:(//)?", "", text))
    is_path = path.startswith(("/", "./", "../")) or (os.path.exists(path) and Path(path).is_socket())
    if is_path and "\0" not in path:
        return Rule(os.path.realpath(path))
    place = url[1] if (url := _URL.fullmatch(text.lower())) else text.lower()
    found = _HOST.fullmatch(f":{place}" if place.isdecimal() else place)
    if found and place.strip(".") and 0 < int(found["port"] or 1) < 1 << 16 and ip_of(found["v6"] or "::"):
        host = found["v6"] or found["host"].rstrip(".") or "localhost"
        return Rule(host, int(found["port"]) if found["port"] else None)
    raise UsageError(
        f"--allow-host cannot read {redact_url(text)!r}",
        hint="give HOST, HOST:PORT, a unix socket's path, or all; a build names those that it refuses",
    )
