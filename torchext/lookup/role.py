"""Who asks for a graph: a node, a build or the gate. All run the same code, and differ only in this."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto


class Role(Enum):
    NODE = auto()
    VERIFY = auto()
    BUILD = auto()
    FORECAST = auto()  # a build of kernels alone, which never calls what it compiles

    @property
    def stores(self) -> bool:
        """At the gate each start must hit by itself, and no node's Dynamo would give a forecast's key."""
        return self in (Role.NODE, Role.BUILD)

    @property
    def is_for_others(self) -> bool:
        """Whether its code is for other machines, whose threads and timings are not known."""
        return self in (Role.BUILD, Role.FORECAST)


class UntilTuned(str):
    """The refusal of a graph that `run --tune` will store."""


@dataclass
class GraphLog:
    """What a build hears of its graphs."""

    guessed_timings: Callable[[], int] = lambda: 0  # how many a virtual GPU has made up so far
    watching: Callable[[], AbstractContextManager[object]] = nullcontext  # around work outside Dynamo
    any_size: bool = False  # whether dynamic graphs are to serve a node's first input too
    entries: list[tuple[str, str]] = field(default_factory=list)  # kind and key of each one used or written
    refusals: list[str] = field(default_factory=list)  # for each graph that is not stored, why
    traced: Callable[[str], object] = lambda _: None  # hears why a frame is not stored
