"""Which of a registry's failures may pass, and how long to wait before trying again."""

import email.utils
import random
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import requests
from urllib3.exceptions import NewConnectionError

from torchext.errors import PackError

_T = TypeVar("_T")

_PASSING = (408, 429, 500, 502, 503, 504)
_ATTEMPTS = 5  # as Docker's client makes
_LONGEST_WAIT = 60.0  # seconds. Docker Hub may ask for hours


def refusal(response: Any, hint: str | None = None) -> PackError:
    error = PackError(
        f"the registry answered {response.status_code} {response.reason}",
        evidence=[" ".join(response.text[:300].split())],
        hint=hint,
    )
    if response.status_code in _PASSING:
        error.retry_after = _seconds(response.headers.get("Retry-After", ""))
    return error


def _seconds(header: str) -> float:
    """It is a number or a date."""
    if header.strip().isdecimal():
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    return 0.0


class Retries:
    """For one transfer. `sign_of_life` keeps a wait from counting as a stall."""

    def __init__(self, session: Any, sign_of_life: Callable[[], object]) -> None:
        self._sign_of_life, self._has_answered = sign_of_life, False
        session.hooks["response"].append(self._hear)

    def _hear(self, response: Any, **_: Any) -> None:
        """Also from the issuer of tokens, whose failures oras would take for a wrong password."""
        self._has_answered = True
        if response.status_code in _PASSING:
            raise refusal(response)

    def run(self, step: Callable[[], _T], attempt: int = 1) -> _T:
        try:
            return step()
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as cause:
            reason = getattr(next(iter(cause.args), None), "reason", None)  # urllib3's
            if any(isinstance(each, ssl.SSLCertVerificationError) for each in getattr(reason, "args", ())):
                raise
            error = PackError(f"{type(cause).__name__}: {cause}")
            error.retry_after = 0.0
            # A node that is offline should turn to its copy at once.
            if not self._has_answered and isinstance(reason, NewConnectionError):
                raise error from None
        except PackError as cause:
            error = cause
        if error.retry_after is None or attempt == _ATTEMPTS:
            raise error
        if error.retry_after > _LONGEST_WAIT:
            error.hint = f"it asks for a pause of {error.retry_after:.0f} s"
            raise error
        # A fleet that was throttled together must not come back together.
        end = time.monotonic() + error.retry_after + random.uniform(0.25, 0.5) * 2**attempt
        while (left := end - time.monotonic()) > 0:
            self._sign_of_life()
            time.sleep(min(left, 1))
        return self.run(step, attempt + 1)
