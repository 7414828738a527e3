"""HTTP for wheels. "It is not there" and "I could not ask" are different answers."""

import base64
import http.client
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchext.errors import TorchextError
from torchext.runners.redaction import redact


class Absent(TorchextError):
    """The server answered that there is no such file."""


class Unreachable(TorchextError):
    """Nothing is known about the file."""


@contextmanager
def fetch(url: str, seconds: float) -> Iterator[Any]:
    """The open response, after redirects. A failure while it is read is `Unreachable` too."""
    shown = redact(url)
    try:
        with urllib.request.build_opener(_Redirects).open(_request(url), timeout=seconds) as response:
            yield response
    except urllib.error.HTTPError as error:
        error.close()
        if error.code in (404, 410):
            raise Absent(f"{shown} does not exist") from None
        refused = error.code in (401, 403, 407, 429)
        raise Unreachable(
            f"cannot tell whether {shown} exists",
            evidence=[f"the server answered {error.code} {str(error.reason).partition(chr(10))[0]}"],
            hint="check your credentials, proxy and rate limit" if refused else "try again, or use --index",
        ) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        late = isinstance(reason, TimeoutError)
        raise Unreachable(
            f"cannot reach {shown}",
            evidence=[f"no answer in {seconds:g} s" if late else redact(str(reason))],
            hint="check the network and HTTPS_PROXY, or name a folder of wheels with --index",
        ) from None


def _request(url: str) -> urllib.request.Request:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(), headers={"Accept": "text/html, */*"}
    )
    if login:
        secret = urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret).decode()}")
    return request


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Keeps credentials for their own server, and never drops from HTTPS to HTTP."""

    def redirect_request(self, request: urllib.request.Request, *more: Any) -> Any:
        following = super().redirect_request(request, *more)
        if following and request.type == "https" and following.type != "https":
            raise urllib.error.URLError("it redirects to an unencrypted address")
        login = request.get_header("Authorization")
        if following and login and (following.type, following.host) == (request.type, request.host):
            following.add_unredirected_header("Authorization", login)
        return following


def follow(link: str, page: str, index: str) -> str:
    """The URL of a `link` on `page`, with the credentials of `index` if it is on the same server."""
    target, source = urllib.parse.urlsplit(urllib.parse.urljoin(page, link)), urllib.parse.urlsplit(index)
    same = (target.scheme, target.netloc) == (source.scheme, source.netloc.rpartition("@")[2])
    return (target._replace(netloc=source.netloc) if same else target).geturl()
