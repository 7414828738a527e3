"""HTTP for wheels. "It is not there" and "I could not ask" are different answers."""

import ssl
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from torchext.errors import TorchextError
from torchext.redaction import redact

_HEADERS = {"Accept": "text/html, */*", "Accept-Encoding": "identity"}


class Absent(TorchextError):
    """The server answered that there is no such file."""


class Unreachable(TorchextError):
    """Nothing is known about the file."""


@contextmanager
def fetch(url: str, seconds: float) -> Iterator[httpx.Response]:
    """The open response, after redirects. A failure while it is read is `Unreachable` too."""
    shown, hooks = redact(url), {"response": [_stay_encrypted]}
    try:
        with (
            httpx.Client(headers=_HEADERS, verify=ssl.create_default_context(), event_hooks=hooks) as client,
            client.stream("GET", url, timeout=seconds, follow_redirects=True) as response,
        ):
            if response.status_code in (404, 410):
                raise Absent(f"{shown} does not exist")
            if not response.is_success:
                refused = response.status_code in (401, 403, 407, 429)
                raise Unreachable(
                    f"cannot tell whether {shown} exists",
                    evidence=[f"the server answered {response.status_code} {response.reason_phrase}"],
                    hint="check your credentials, proxy and rate limit"
                    if refused
                    else "try again, or use --index",
                )
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:  # SOCKS needs a package
        late = isinstance(error, httpx.TimeoutException)
        raise Unreachable(
            f"cannot reach {shown}",
            evidence=[f"no answer in {seconds:g} s" if late else redact(str(error), url)],
            hint="check the network and HTTPS_PROXY, or name a folder of wheels with --index",
        ) from None


def _stay_encrypted(response: httpx.Response) -> None:
    following = (
        response.url.join(response.headers["Location"]) if response.has_redirect_location else response.url
    )
    if response.url.scheme == "https" and following.scheme != "https":
        raise httpx.HTTPError("it redirects to an unencrypted address")


def follow(link: str, page: httpx.URL, index: str) -> str:
    """The URL of a `link` on `page`, with the credentials of `index` if it is on the same server."""
    joined = urllib.parse.urljoin(str(page.copy_with(userinfo=b"")), link)
    target, source = urllib.parse.urlsplit(joined), urllib.parse.urlsplit(index)
    same = (target.scheme, target.netloc) == (source.scheme, source.netloc.rpartition("@")[2])
    return (target._replace(netloc=source.netloc) if same else target).geturl()
