"""Moves one file to or from a URL, in a child process.

A child can be stopped at a deadline whatever its library is waiting for, and it keeps fsspec's event
loop and a cloud SDK out of the user's process, which may fork later.
"""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torchext.errors import BuildError, PackError, UnsupportedError
from torchext.processes import Child, send
from torchext.progress import Progress
from torchext.redaction import redact
from torchext.store.address import PackAddress
from torchext.store.locks import Patience

_MAX_BYTES = 64 << 30
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")

Move = Callable[[Any, str, Any], Any]  # takes the file system, the path on it and fsspec's callback


def transfer(
    action: str, address: PackAddress, move: Move, patience: Patience, progress: Progress | None
) -> Any:
    """What `move` returns. `action` words a failure, and a full disk raises OSError."""
    failure, shown = f"cannot {action} {address.name}", progress or Progress()
    try:
        with Child("the transfer", quote=lambda _: []) as child:  # libraries log URLs whole
            result = child.start(scratch=False).call(
                _move, move, address.location, failure,
                on_message=lambda counts: shown.update("bytes", *counts), **vars(patience),
            )  # fmt: skip
    except (BuildError, OSError) as error:
        cause = error.message if isinstance(error, BuildError) else str(error)
        raise PackError(failure, evidence=[redact(cause, address.location)]) from None
    if isinstance(result, OSError):
        raise result
    return result


def download(file: str, known: str | None, system: Any, path: str, callback: Any) -> tuple[bool, str | None]:
    """Fetch unless the remote's version is `known`. Returns whether it did, and that version."""
    version = _version(system, path)
    if changed := version is None or version != known:
        system.get_file(path, file, callback=callback)
    return changed, version


def upload(file: Path, system: Any, path: str, callback: Any) -> None:
    # Without a length the body is sent in chunks, which object stores refuse.
    http = {"method": "put", "headers": {"Content-Length": str(os.path.getsize(file))}}
    system.put_file(
        str(file), path, callback=callback, **(http if path.startswith(("http:", "https:")) else {})
    )


def _move(move: Move, url: str, failure: str) -> Any:
    try:
        return move(*_open(url), _reporter())
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return OSError(error.errno, os.strerror(error.errno))
        kind = "not found" if isinstance(error, FileNotFoundError) else type(error).__name__
        evidence = [redact(f"{kind}: {error}", url)]
        if not isinstance(error, ImportError):
            raise PackError(failure, evidence=evidence) from None
        hint = "HTTP needs `pip install aiohttp`, and S3 `pip install s3fs`; fsspec's manual lists the others"
        raise UnsupportedError(failure, evidence=evidence, hint=hint) from None


def _reporter() -> Any:
    import fsspec

    said = 0.0

    def report(size: int | None, value: int, **_: Any) -> None:
        nonlocal said
        if max(value, size or 0) > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES:,} bytes")
        if time.monotonic() - said > 0.1:
            said = time.monotonic()
            send((value, size))

    report(None, 0)
    return fsspec.Callback(hooks={"report": report})


def _open(url: str) -> tuple[Any, str]:
    """The file system, and the path on it."""
    import fsspec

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
