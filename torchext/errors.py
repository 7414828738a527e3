"""Every error says what failed, shows the evidence and gives the next step."""

import difflib
from collections.abc import Iterable
from typing import Any


class Explained(BaseException):
    """The wording and exit code shared by `TorchextError` and `StrictMiss`."""

    exit_code = 1

    def __init__(self, message: str, *, evidence: Iterable[str] = (), hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.evidence = tuple(line for item in evidence for line in item.splitlines())
        self.hint = hint

    def __str__(self) -> str:
        details = [*self.evidence, *([f"hint: {self.hint}"] if self.hint else [])]
        return "\n  ".join([self.message, *details])

    def to_json(self) -> dict[str, Any]:
        return {
            "type": type(self).__name__,
            "message": self.message,
            "evidence": list(self.evidence),
            "hint": self.hint,
        }


class TorchextError(Explained, Exception):
    """A build or a check failed."""


class UsageError(TorchextError, ValueError):
    """The request itself is wrong."""

    exit_code = 2


class UnsupportedError(TorchextError):
    """A tool is missing, or this environment cannot do the work."""

    exit_code = 3


class BuildError(TorchextError):
    """A requested slice could not be built."""


class BundleError(TorchextError):
    """Bytes are not a readable offload bundle or code object."""


class PackError(TorchextError):
    """A pack or a cache cannot be read, written or fetched."""

    retry_after: float | None = None  # if the fault may pass, the seconds that the remote asks us to wait


class HipError(TorchextError):
    """The HIP runtime refused to load or launch a kernel."""


class StrictMiss(Explained):
    """A node would have to compile, and `strict` forbids it.

    This is no `Exception`, because Inductor's fallbacks and both autotuners catch those and carry on.
    """


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of: the first, among equals."""
    likeness = {each: difflib.SequenceMatcher(None, each, name).ratio() for each in known}
    return max((each for each in likeness if likeness[each] >= 0.5), key=likeness.__getitem__, default=None)


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    return f"did you mean {guess}?" if (guess := nearest(name, known)) else None
