"""What a worker knows of itself: the GPU that it stands for, and what that could not tell."""

from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from torchext.errors import BuildError
from torchext.targets import Profile


@dataclass
class Worker:
    profile: Profile
    label: str  # names the model in errors
    notes: list[str] = field(default_factory=list)  # what could not be prebuilt
    timings: int = 0  # benchmarks that were answered with a guess
    guesses: int = 0  # reads of a tensor's values that were answered with a guess
    reads: Counter[str] = field(default_factory=Counter)  # the same, by place
    readers: tuple[str, ...] = ()  # files that only pass such values on, as a server does with its tokens
    gpus: int = 8  # all that torch's stand-in device guard offers
    peak: int = 0  # the most bytes that one GPU's tensors have taken
    workspaces: dict[int, object] = field(default_factory=dict)  # the BLAS library's, by device

    current: ClassVar["Worker"]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def reach(self, used: int) -> None:
        self.peak = max(self.peak, used)

    def leave_loop(self, place: str) -> None:
        raise BuildError(f"{place} loops on a tensor's values, which a virtual GPU does not have")
