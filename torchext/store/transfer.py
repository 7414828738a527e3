"""Moves one file to or from a URL, in a child process.

A child can be stopped at a deadline whatever its library is waiting for, and it keeps fsspec's event
loop and a cloud SDK out of the user's process, which may fork later.
"""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torchext import settings
from torchext.errors import BuildError, PackError, TorchextError, UnsupportedError
from torchext.processes import Child, send
from torchext.progress import Progress
from torchext.redaction import redact
from torchext.store.address import PackAddress
from torchext.store.locks import Patience

_MAX_BYTES = 64 << 30
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")

_PACKAGES = "torchext's `remote` extra has those for HTTP, S3 and OCI; fsspec's manual lists the others"

Move = Callable[[PackAddress, Any], Any]  # also takes fsspec's callback


def transfer(action: str, address: PackAddress, move: Move, patience: Patience, progress: Progress) -> Any:
    """What `move` returns. `action` words a failure, and a full disk raises OSError."""
    failure, deadline = f"cannot {action} {address.name}", time.monotonic() + patience.total
    try:
        with Child("the transfer", quote=lambda _: []) as child:  # libraries log URLs whole
            result = child.start(scratch=False).call(
                _move, move, address, failure,
                on_message=lambda counts: progress.update("bytes", *counts), **vars(patience),
            )  # fmt: skip
    except (BuildError, OSError) as error:
        cause = error.message if isinstance(error, BuildError) else str(error)
        is_late = action == "fetch" and time.monotonic() >= deadline
        hint = f"{settings.FETCH_TIMEOUT} sets that bound, in seconds" if is_late else None
        raise PackError(failure, evidence=[redact(cause, address.location)], hint=hint) from None
    if isinstance(result, OSError | TorchextError):
        raise result
    return result


def download(file: str, known: str | None, address: PackAddress, callback: Any) -> tuple[bool, str | None]:
    """Fetch unless the remote's version is `known`. Returns whether it did, and that version."""
    if reference := address.oci:
        from torchext.store import registry

        return registry.pull(reference, file, known, callback)
    import fsspec

    system, path = _open(address.location)
    version = _version(system, path)
    if changed := version is None or version != known:
        # Otherwise s3fs holds up to ten parts of 50 MiB in memory, and counts none until it has them all.
        streaming = {"max_concurrency": 1} if "s3" in system.protocol else {}
        # The plain copy counts each block. SFTP's, FTP's and HDFS's count none, so they seem stalled.
        get_file = (
            system.get_file if system.async_impl else partial(fsspec.AbstractFileSystem.get_file, system)
        )
        get_file(path, file, callback=callback, **streaming)
    return changed, version


def upload(file: Path, address: PackAddress, callback: Any) -> tuple[str | None, str | None]:
    """Returns a registry's digest for it, and what was there before, if the server tells."""
    if reference := address.oci:
        from torchext.store import registry

        return registry.push(reference, file, callback)
    system, path = _open(address.location)
    earlier = None
    with suppress(Exception):  # a writer may have no right to read
        earlier = f"the file that was at {address.name}" if system.info(path)["type"] == "file" else None
    # Without a length the body is sent in chunks, which object stores refuse.
    http = {"method": "put", "headers": {"Content-Length": str(os.path.getsize(file))}}
    system.put_file(
        str(file), path, callback=callback, **(http if path.startswith(("http:", "https:")) else {})
    )
    return None, earlier


def _move(move: Move, address: PackAddress, failure: str) -> Any:
    try:
        import fsspec

        (callback := fsspec.Callback(hooks={"report": _report})).call()
        return move(address, callback)
    except TorchextError as error:
        evidence = [redact(line, address.location) for line in (error.message, *error.evidence)]
        worded = type(error)(failure, evidence=evidence, hint=error.hint)
        if isinstance(error, PackError) and isinstance(worded, PackError):
            worded.retry_after = error.retry_after
        return worded  # of one that is raised, only the words reach the parent
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return OSError(error.errno, os.strerror(error.errno))
        kind = "not found" if isinstance(error, FileNotFoundError) else type(error).__name__
        evidence = [redact(f"{kind}: {error}", address.location)]
        if isinstance(error, ImportError):
            raise UnsupportedError(
                failure, evidence=evidence, hint=f"it needs a package; {_PACKAGES}"
            ) from None
        raise PackError(failure, evidence=evidence) from None


def _report(size: int | None, value: int, **_: Any) -> None:
    """Each count is a sign of life to the parent."""
    if max(value, size or 0) > _MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {_MAX_BYTES:,} bytes")
    send((value, size))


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
