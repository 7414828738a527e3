"""Keeps secrets out of plans, logs and errors."""

import re

from torchext import store


def redact(text: str) -> str:
    """`text` without the credentials and queries of its URLs, or the value of a word like HF_TOKEN=..."""
    text = re.sub(r"[A-Za-z][A-Za-z0-9+.-]*://[^\s,]+", lambda url: store.redact(url[0]), text)
    return re.sub(r"(?is)^([\w-]*(?:token|secret|password|[_-]key))=.+", r"\1=***", text)


def redact_command(words: list[str]) -> list[str]:
    """Also hides the word after an option such as --api-key."""
    secret = [False, *(re.fullmatch(r"--[\w-]*(token|secret|password|[_-]key)", word) for word in words)]
    return ["***" if hidden else redact(word) for word, hidden in zip(words, secret, strict=False)]
