"""What the caller of `run_job` and its workers share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torchext.targets import Profile


@dataclass(frozen=True)
class Seat:
    """One worker's profile, and where it writes."""

    profile: Profile
    pipe: int
    directory: str

    @property
    def log(self) -> str:
        return f"{self.directory}/log"


@dataclass(frozen=True)
class Request:
    """What the process that forks the workers is asked to do."""

    function: str
    payload: bytes  # pickled; opened only once the virtual GPU is in place
    label: str
    seats: tuple[Seat, ...]
    parallel: int
    preload: tuple[str, ...]
    pipe: int
    caller: int


@dataclass
class Worker:
    """A job's view of the worker that it runs in."""

    profile: Profile
    label: str
    post: Callable[[str, Any], None]
    notes: list[str] = field(default_factory=list)  # what could not be prebuilt
    timings: int = 0  # benchmarks that were answered with a guess
    guesses: int = 0  # reads of a tensor's values that were answered with zeros
    _lock: threading.Lock = field(default_factory=threading.Lock)

    current: ClassVar["Worker"]

    def send(self, message: Any) -> None:
        """Hand `message` to the caller's `on_message`. Any thread may call this."""
        with self._lock:
            self.post("message", message)

    def alive(self) -> None:
        """Tell the caller that the job is making progress."""
        with self._lock:
            self.post("alive", None)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
