"""The gateway as the Hugging Face Hub. Reads are passed on. Changes end here, and seem to succeed."""

import functools
import json
import re
import secrets
import ssl
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin

from torchext.redaction import redact
from torchext.sandbox import gateway

# These POSTs only ask. They are matched whole, since a file or a revision may have any name.
_QUESTIONS = re.compile(
    r"/api/(models|datasets|spaces|kernels|buckets)/([\w-][\w.-]*/){1,2}paths-info(/(?!\.)[\w.%+-]+)?"
    r"|/(?!api/)([\w-][\w.-]*/){1,3}git-upload-pack"
)
_LFS = re.compile(r"/(?!api/)([\w-][\w.-]*/){1,3}info/lfs/objects/batch")
_OF_ONE_HOP = re.compile(
    r"(?i)host|connection|keep-alive|transfer-encoding|expect|upgrade|proxy-.*|x-(http-)?method.*"
)
_LARGEST_KEPT = 1 << 24
_redirects: dict[str, str] = {}  # where the Hub keeps a file, by the path that stands for it


class Skipped(NamedTuple):
    request: str


def relay(request: BaseHTTPRequestHandler, origin: str, root: Path, tell: Callable[[object], None]) -> None:
    """`origin` is what the client takes this server for, unless it came by HF_ENDPOINT."""
    port = request.connection.getsockname()[1]
    theirs, ours = origin or gateway.hub_endpoint(), origin or f"http://127.0.0.1:{port}"
    if "Transfer-Encoding" in request.headers:
        return request.send_error(411)
    path, body = request.path.partition("?")[0], _body(request)
    asked: Any = {}
    with suppress(ValueError):
        asked = json.loads(body)
    asked = asked if isinstance(asked, dict) else {}
    is_question = _QUESTIONS.fullmatch(path) or (
        _LFS.fullmatch(path) and asked.get("operation") == "download"
    )
    if request.command in ("GET", "HEAD") or (request.command == "POST" and is_question):
        return _pass_on(request, body, theirs, ours, root)
    tell(Skipped(f"{request.command} {path}"))
    if not (path.startswith("/api/") or _LFS.fullmatch(path)):
        return request.send_error(403, "A build can only read from the Hub")
    answer = json.dumps(_success(path, asked, ours)).encode()
    _begin(request, 200, [("Content-Type", "application/json"), ("Content-Length", str(len(answer)))])
    request.wfile.write(answer)
    return None


def _body(request: BaseHTTPRequestHandler) -> bytes:
    left, kept = int(request.headers.get("Content-Length") or 0), b""
    while left > 0 and (data := request.rfile.read(min(left, _LARGEST_KEPT))):
        left, kept = left - len(data), kept or data
    return kept


def _success(path: str, asked: dict[str, Any], ours: str) -> dict[str, Any]:
    """All that a client reads from the answers to a push. To it, the Hub has each large file already."""
    if found := re.match(r"/api/(\w+)s/(.+?)/(commit|preupload)/", path):
        kind, name = found[1], found[2]
    else:
        kind = asked.get("type") or "model"
        name = f"{asked.get('organization') or 'virtual'}/{asked.get('name') or 'virtual'}"
    url = f"{ours}/{'' if kind == 'model' else f'{kind}s/'}{name}"
    return {
        "url": url,
        "files": [
            {"path": each["path"], "uploadMode": "lfs", "shouldIgnore": False}
            for each in asked.get("files", ())
        ],
        "objects": asked.get("objects", []),
        "commitUrl": f"{url}/commit/0",
        "commitOid": "0",
        "pullRequestUrl": f"{url}/discussions/0",
    }


@functools.cache
def _client(root: Path) -> Any:
    import httpx

    context = ssl.create_default_context()
    context.load_verify_locations(root / gateway.TRUSTED)
    client = httpx.Client(verify=context, timeout=httpx.Timeout(None, connect=60), limits=httpx.Limits())
    client.headers.clear()
    return client


def _pass_on(request: BaseHTTPRequestHandler, body: bytes, theirs: str, ours: str, root: Path) -> None:
    import httpx

    url = _redirects.get(request.path) if request.command != "POST" else None
    headers = [
        (name, value)
        for name, value in request.headers.items()
        if not (_OF_ONE_HOP.fullmatch(name) or (url and name.lower() in ("authorization", "cookie")))
    ]
    url = url or theirs + request.path
    try:
        asking = httpx.Request(request.command, url, headers=headers, content=body or None)
        answer = _client(root).send(asking, stream=True)
    except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
        return request.send_error(502, ascii(redact(f"The Hub is out of reach: {error}", url)))
    port, headers = request.connection.getsockname()[1], []
    for name, value in ((name.decode(), value.decode("latin-1")) for name, value in answer.headers.raw):
        if name.lower() == "location" and (target := urljoin(url, value)).startswith(f"{theirs}/"):
            value = ("" if value.startswith("/") else ours) + target.removeprefix(theirs)
        elif (
            name.lower() == "location"
        ):  # under another name, since clients tell the Hub from a store by that
            _redirects[path := f"/{secrets.token_hex(16)}"] = target
            value = f"http://localhost:{port}{path}"
        headers += [] if _OF_ONE_HOP.fullmatch(name) else [(name, value.replace(f"<{theirs}/", f"<{ours}/"))]
    has_length = "Content-Length" in answer.headers or request.command == "HEAD"
    _begin(request, answer.status_code, headers + ([] if has_length else [("Connection", "close")]))
    try:
        for data in answer.iter_raw():
            request.wfile.write(data)
    except httpx.HTTPError:
        request.close_connection = True
    finally:
        answer.close()


def _begin(request: BaseHTTPRequestHandler, status: int, headers: list[tuple[str, str]]) -> None:
    request.send_response_only(status)
    for name, value in headers:
        request.send_header(name, value)
    request.end_headers()
