"""The process that `transfer` starts: a request on stdin; progress, then the outcome, on stdout."""

from __future__ import annotations

import json
import math
import os
import signal
import sys
import time
from typing import Any
from urllib.parse import unquote

import fsspec

_MAX_BYTES = 64 << 30
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")


class _Reporter(fsspec.Callback):  # type: ignore[misc]
    _said = 0.0

    def call(self, *args: Any, **kwargs: Any) -> None:
        if max(self.value, self.size or 0) > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES:,} bytes")
        if time.monotonic() - self._said > 0.1:
            self._said = time.monotonic()
            _say({"done": self.value, "total": self.size})


def _say(message: dict[str, Any]) -> None:
    print("\n" + json.dumps(message), flush=True)


def _open(url: str) -> tuple[Any, str]:
    """The file system, and the path on it."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        import aiohttp

        # The parent keeps the time. trust_env honours the proxy variables.
        client = {"timeout": aiohttp.ClientTimeout(total=None), "trust_env": True}
        # A signed query must be sent as it is spelt.
        return fsspec.filesystem(scheme, encoded="?" in url, client_kwargs=client), f"{scheme}://{rest}"
    credentials, at, place = rest.partition("@")
    key, colon, secret = credentials.partition(":")
    if scheme == "s3" and at and colon and "/" not in key:
        return fsspec.filesystem(scheme, key=unquote(key), secret=unquote(secret)), place
    if scheme not in fsspec.available_protocols():
        raise ImportError(f"fsspec knows no {scheme}://")
    system, path = fsspec.core.url_to_fs(f"{scheme}://{rest}")
    return system, path


def _version(system: Any, path: str) -> str | None:
    """What changes when the file does, if the server tells."""
    try:
        info = system.info(path)
    except Exception:  # the download that follows names the cause better
        return None
    marks = [str(info[name]) for name in _VERSION_FIELDS if info.get(name)]
    return " ".join([str(info.get("size")), *marks]) if marks else None


def _serve(request: dict[str, Any]) -> dict[str, Any]:
    system, path = _open(request["url"])
    reporter = _Reporter()
    reporter.call()
    if request["upload"]:
        # Without a length the body is sent in chunks, which object stores refuse.
        http = {"method": "put", "headers": {"Content-Length": str(os.path.getsize(request["file"]))}}
        system.put_file(
            request["file"],
            path,
            callback=reporter,
            **(http if path.startswith(("http://", "https://")) else {}),
        )
        return {"pushed": True}
    version = _version(system, path)
    changed = version is None or version != request["known"]
    if changed:
        system.get_file(path, request["file"], callback=reporter)
    return {"fetched": changed, "version": version}


def main() -> None:
    request = json.load(sys.stdin)
    signal.alarm(math.ceil(request["seconds"]) + 10)  # for a parent that was killed
    try:
        _say(_serve(request))
    except Exception as error:
        text = f"{'not found' if isinstance(error, FileNotFoundError) else type(error).__name__}: {error}"
        number = error.errno if isinstance(error, OSError) else None
        _say({"error": text, "errno": number, "unsupported": isinstance(error, ImportError)})
