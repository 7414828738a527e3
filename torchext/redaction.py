"""Keeps secrets out of plans, logs, errors and command lines."""

import re
from urllib.parse import unquote

_LIKE_A_URL = re.compile(r"(?P<scheme>.*?://|.*?\b(?:https?|s3|oci):/)(?P<rest>.*)", re.DOTALL)  # or mistyped
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://(?:[^\s/@]*@)?[^\s,]*")  # a password may hold commas
_CREDENTIALS = re.compile(r"(?:(.*)(@)(?!sha256:))?(.*)", re.DOTALL)  # a registry's digest follows an @ too
_SECRET_NAME = r"(?i:[\w-]*(?:token|secret|passw(?:or)?d|credentials?|apikey|[_-]key(?:_id)?))"


def redact_url(location: str) -> str:
    """Without its user, password and query. Where those are hard to tell apart, less is shown."""
    url = _LIKE_A_URL.fullmatch(location)
    if url is None:
        return location
    credentials, at, place = _split_credentials(url["rest"])
    if "?" in credentials:
        return f"{url['scheme']}***"
    place, question, _ = place.partition("?")
    return f"{url['scheme']}{'***@' if at else ''}{place}{'?***' if question else ''}"


def _split_credentials(rest: str) -> tuple[str, str, str]:
    credentials, at, place = _CREDENTIALS.findall(rest)[0]
    return credentials, at, place


def redact(text: str, url: str = "") -> str:
    """Without the secrets of its URLs, the value of a word like HF_TOKEN=..., or any spelling of `url`'s."""
    text = _URL_IN_TEXT.sub(lambda found: redact_url(found[0]), text.replace(url, redact_url(url)))
    rest = url.partition("://")[2]
    user, _, password = _split_credentials(rest)[0].partition(":")
    query = rest.partition("?")[2]
    values = [part.partition("=")[2] or part for part in query.split("&")]
    # Short values, such as dl=1, are no secret, and would match much else.
    secrets = {password, *(part for part in (user, query, *values) if len(part) >= 6)} - {""}
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(rf"(?s)^({_SECRET_NAME})=.+", r"\1=***", text)


def redact_variable(name: str, value: str) -> str:
    return redact(f"{name}={value}").partition("=")[2]


def redact_command(words: list[str]) -> list[str]:
    """Also hides the word after an option such as --api-key."""
    secret = [False, *(re.fullmatch(f"--{_SECRET_NAME}", word) for word in words)]
    return ["***" if hidden else redact(word) for word, hidden in zip(words, secret, strict=False)]
