"""The state of a process's virtual GPU, and all that it says to the outside.

It reaches no other process itself. Whoever installs it overrides the methods that it wants to hear.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torchext.errors import BuildError
from torchext.targets import Profile


class Group(NamedTuple):
    """Its members once it is used, and none when it is made."""

    ranks: tuple[int, ...]


class Post(NamedTuple):
    sender: int
    channel: Any
    value: Any


class Fetch(NamedTuple):
    """Answered with the next value that `sender` posts there, or None if it has ended."""

    receiver: int
    sender: int
    channel: Any


class Barrier(NamedTuple):
    """The channel on which ranks wait for files that the first one makes."""

    ranks: tuple[int, ...]


class Peer(NamedTuple):
    """A rank that exchanges tensors with this one alone, as another stage of a pipeline does."""

    rank: int


class Timed(NamedTuple):
    """A benchmark was answered. A long search shows no other sign of life."""


class Identified(NamedTuple):
    """The program has read what tells this GPU from its twins: its name, or the size of its memory."""


@dataclass
class VirtualGpu:
    profile: Profile
    label: str  # names the model in errors
    shared: Path  # a directory that all the virtual GPUs of a build can write to
    notes: list[str] = field(default_factory=list)  # what could not be prebuilt
    timings: int = 0  # benchmarks that were answered with a guess
    guesses: int = 0  # reads of a tensor's values that were answered with a guess
    reads: Counter[str] = field(default_factory=Counter)  # the same, by place
    readers: tuple[str, ...] = ()  # files that only pass such values on, as a server does with its tokens
    is_identified: bool = False
    gpus: int = 8  # all that torch's stand-in device guard offers
    peak: int = 0  # the most bytes that one GPU's tensors have taken
    workspaces: dict[int, object] = field(default_factory=dict)  # the BLAS library's, by device

    current: ClassVar["VirtualGpu"]

    def tell(self, message: Group | Post | Peer | Timed | Identified) -> None:
        pass

    def ask(self, question: Fetch) -> Any:
        return None

    def identify(self) -> None:
        if not self.is_identified:
            self.is_identified = True
            self.tell(Identified())

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def reach(self, used: int) -> None:
        self.peak = max(self.peak, used)

    def leave_loop(self, place: str) -> None:
        raise BuildError(f"{place} loops on a tensor's values, which a virtual GPU does not have")
