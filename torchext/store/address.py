"""How users name a pack: a path or a URL, with `#sha256=DIGEST` after it to pin the content."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from torchext.errors import UsageError
from torchext.redaction import redact_url
from torchext.store import entry

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_OCI = re.compile(
    r"(?i:oci)://(?:(?P<user>[^:/]*):(?P<password>[^/]*)@)?"
    r"(?P<registry>(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?)"
    r"(?P<repository>(?:/[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*)+)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class OciReference:
    registry: str
    repository: str
    tag: str
    digest: str | None  # of the manifest; it wins over the tag
    account: tuple[str, str] | None = field(repr=False)


@dataclass(frozen=True, repr=False)
class PackAddress:
    location: str  # may hold credentials: show `name`
    sha256: str | None = None

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> PackAddress:
        location, *pin = re.split(r"#sha256[=:]", os.fspath(source), maxsplit=1, flags=re.IGNORECASE)
        if location.lower().startswith("file://"):
            location = unquote(location[len("file://") :].removeprefix("localhost"))
        digest = pin[0].strip().lower() if pin else None
        if digest is not None and not entry.is_key(digest):
            raise UsageError(
                f"the digest after {redact_url(location)} is not 64 hex digits",
                hint="give what `sha256sum` or `torchext pack push` prints for the pack",
            )
        return cls(location, digest)

    def __repr__(self) -> str:
        return f"PackAddress({self.name!r})"

    @property
    def is_remote(self) -> bool:
        return _SCHEME.match(self.location) is not None

    @property
    def oci(self) -> OciReference | None:
        if not self.location.lower().startswith("oci://"):
            return None
        if not (parts := _OCI.fullmatch(self.location)):
            raise UsageError(
                f"{self.name} does not name a pack in a registry",
                hint="write oci://REGISTRY/NAME:TAG or oci://REGISTRY/NAME@sha256:DIGEST; NAME is lower-case",
            )
        account = (unquote(parts["user"]), unquote(parts["password"])) if parts["user"] else None
        repository, tag = parts["repository"][1:], parts["tag"] or "latest"
        return OciReference(parts["registry"], repository, tag, parts["digest"], account)

    @property
    def is_pinned(self) -> bool:
        return bool(self.sha256 or (self.oci and self.oci.digest))

    @property
    def name(self) -> str:
        return redact_url(self.location)
