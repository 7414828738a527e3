"""What a run prints: all of it for the log, and its errors and its end for a message."""

import collections
import os
import re

from torchext.processes.child import last_words
from torchext.processes.logs import Log
from torchext.redaction import WITHHELD, redact

LONGEST_LINE = 1 << 16
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"(^|[])]:? +|\| )[\w.]*(Error|Exception|error): ")  # after any prefix of a log
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_LINES_KEPT, _LINES_SHOWN = 400, 20


class Output:
    def __init__(self, name: str, log: Log | None, secrets: list[str]) -> None:
        self._secrets = [*map(os.fsencode, secrets)]
        self._name, self._log, self._partial = name, log, b""
        self._tail = collections.deque[str](maxlen=_LINES_KEPT)
        self._first_error: list[str] = []
        self.errors: list[str] = []  # of its last traceback, with those that led to it

    def add(self, data: bytes) -> None:
        """No data means the end."""
        *lines, self._partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        if not data or len(self._partial) > LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        lines = [line for line in lines if line.strip()]
        for secret in self._secrets:
            lines = [line.replace(secret, WITHHELD.encode()) for line in lines]
        if self._log:
            self._log.write(b"".join(b"[%s] %s\n" % (self._name.encode(), line) for line in lines))
        for line in (_COLOUR.sub("", line.decode(errors="replace")) for line in lines):
            if "Traceback (most recent" in line and not any(self.mentions(each, 2) for each in _CHAINED):
                self.errors = []
            elif _ERROR.search(line):
                self.errors = [*self.errors[-_LINES_SHOWN:], line]
                self._first_error = self._first_error or [line]
            self._tail.append(line)

    def mentions(self, text: str, lines: int = _LINES_SHOWN) -> bool:
        return any(text in line for line in [*self._tail][-lines:])

    def last_lines(self) -> list[str]:
        """Also its first error. A server's last lines only say that another of its processes has died."""
        tail = [*self._tail][-_LINES_SHOWN:]
        return [
            redact(line)[:300]
            for line in (*(f"{each} [...]" for each in self._first_error if each not in tail), *tail)
        ]

    def last_words(self) -> list[str]:
        """For a Python that crashed under faulthandler."""
        return [*map(redact, last_words("\n".join(self._tail)))]
