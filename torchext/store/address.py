"""How users name a pack: a path or a URL, with `#sha256=DIGEST` after it to pin the content."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from torchext.errors import UsageError
from torchext.redaction import redact_url
from torchext.store import entry

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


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
    def name(self) -> str:
        return redact_url(self.location)
