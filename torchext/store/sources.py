"""How users name a pack: a path or a URL, with `#sha256=DIGEST` after it to pin the content."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from torchext.errors import UsageError
from torchext.store import entry

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_LIKE_A_URL = re.compile(r"(?P<scheme>.*?://|.*?\b(?:https?|s3):/)(?P<rest>.*)", re.DOTALL)  # or mistyped
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://[^\s'\"]+")


@dataclass(frozen=True, repr=False)
class Source:
    location: str  # may hold credentials: show `name`
    sha256: str | None = None

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> Source:
        location, *pin = re.split(r"#sha256[=:]", os.fspath(source), maxsplit=1, flags=re.IGNORECASE)
        if location.lower().startswith("file://"):
            location = unquote(location[len("file://") :].removeprefix("localhost"))
        digest = pin[0].strip().lower() if pin else None
        if digest is not None and not entry.is_key(digest):
            raise UsageError(
                f"the digest after {redact(location)} is not 64 hex digits",
                hint="give what `sha256sum` or `torchext pack push` prints for the pack",
            )
        return cls(location, digest)

    def __repr__(self) -> str:
        return f"Source({self.name!r})"

    @property
    def is_remote(self) -> bool:
        return _SCHEME.match(self.location) is not None

    @property
    def name(self) -> str:
        return redact(self.location)

    def scrub(self, text: str) -> str:
        """A library's message without this source's credentials, however it spells them."""
        text = _URL_IN_TEXT.sub(lambda url: redact(url[0]), text.replace(self.location, self.name))
        rest = self.location.partition("://")[2]
        user, _, password = rest.rpartition("@")[0].partition(":")
        query = rest.partition("?")[2]
        values = [part.partition("=")[2] or part for part in query.split("&")]
        # Short values, such as dl=1, are no secret, and would match much else.
        secrets = {password, *(part for part in (user, query, *values) if len(part) >= 6)} - {""}
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def redact(location: str) -> str:
    """A URL without its user, password and query. Where those are hard to tell apart, less is shown."""
    url = _LIKE_A_URL.fullmatch(location)
    if url is None:
        return location
    credentials, at, place = url["rest"].rpartition("@")
    if "?" in credentials:
        return f"{url['scheme']}***"
    place, question, _ = place.partition("?")
    return f"{url['scheme']}{'***@' if at else ''}{place}{'?***' if question else ''}"
