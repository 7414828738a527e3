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
_TRACEBACK = "Traceback (most recent"
_EXCEPTION = re.compile(r"([\w<>]+\.)*(_?[A-Z]\w*|\w*error)(:|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_LINES_KEPT, _LINES_SHOWN, _EXCEPTIONS_SHOWN = 400, 20, 4


class Output:
    def __init__(self, name: str, log: Log | None, secrets: list[str]) -> None:
        self._secrets = [*map(os.fsencode, secrets)]
        self._name, self._log, self._partial = name, log, b""
        self._tail = collections.deque[str](maxlen=_LINES_KEPT)
        self._first_error: list[str] = []
        self._prefixes: set[str] = set()  # of the lines of its tracebacks that have yet to end
        self._exceptions: dict[str, str] = {}  # the lines that ended the others, by their text alone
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
            self._follow_tracebacks(line)
            if _TRACEBACK in line and not any(self.mentions(each, 2) for each in _CHAINED):
                self.errors = []
            elif _ERROR.search(line):
                self.errors = [*self.errors[-_LINES_SHOWN:], line]
                self._first_error = self._first_error or [line]
            self._tail.append(line)

    def _follow_tracebacks(self, line: str) -> None:
        """The exception is the first line that is not indented, after whatever a launcher or a log adds."""
        if _TRACEBACK in line:
            self._prefixes.add(_undated(line.partition(_TRACEBACK)[0]))
        for prefix in self._prefixes:
            if _undated(line[: len(prefix)]) == prefix and _EXCEPTION.match(text := line[len(prefix) :]):
                self._prefixes.remove(prefix)
                self._exceptions.pop(text, None)
                self._exceptions[text] = line
                if len(self._exceptions) > _EXCEPTIONS_SHOWN:  # the first stays
                    del self._exceptions[[*self._exceptions][1]]
                return

    def mentions(self, text: str, lines: int = _LINES_SHOWN) -> bool:
        return any(text in line for line in [*self._tail][-lines:])

    def last_lines(self) -> list[str]:
        """Also its exceptions. A job's last lines may only say that another of its processes has died."""
        tail = [*self._tail][-_LINES_SHOWN:]
        earlier = dict.fromkeys([*self._first_error, *self._exceptions.values()])
        return [
            redact(line)[:300] for line in (*(f"{each} [...]" for each in earlier if each not in tail), *tail)
        ]

    def last_words(self) -> list[str]:
        """For a Python that crashed under faulthandler."""
        return [*map(redact, last_words("\n".join(self._tail)))]


def _undated(prefix: str) -> str:
    return re.sub(r"\d", "0", prefix)
