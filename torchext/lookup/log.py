"""What a build hears of its graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field


@dataclass
class GraphLog:
    guessed_timings: Callable[[], int] = lambda: 0  # how many a virtual GPU has made up so far
    watching: Callable[[], AbstractContextManager[object]] = nullcontext  # around work outside Dynamo
    any_size: bool = False  # whether dynamic graphs are to serve a node's first input too
    entries: list[tuple[str, str]] = field(default_factory=list)  # kind and key of each one used or written
    refusals: list[str] = field(default_factory=list)  # for each graph that is not stored, why
    traced: Callable[[str], object] = lambda _: None  # hears why a frame is not stored
