"""What a worker knows of itself: the GPU that it stands for, and what that could not tell."""

from dataclasses import dataclass, field
from typing import ClassVar

from torchext.targets import Profile


@dataclass
class Worker:
    profile: Profile
    label: str  # names the model in errors
    notes: list[str] = field(default_factory=list)  # what could not be prebuilt
    timings: int = 0  # benchmarks that were answered with a guess
    guesses: int = 0  # reads of a tensor's values that were answered with zeros

    current: ClassVar["Worker"]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
