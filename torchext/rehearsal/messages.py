"""What the supervisor tells an agent, and what agents tell it.

Kernels go as `KernelConfigs`. An agent also passes on what its virtual GPU says: see `gpu.state`.
"""

import functools
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchext.targets import Profile, Software

ASSIGNMENT = "_TORCHEXT_VIRTUAL"  # names a pickled `Assignment`, and makes a process a virtual GPU


class World(NamedTuple):
    nodes: int
    per_node: int

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    def variables(self, rank: int) -> dict[str, str]:
        """What torchrun gives a rank."""
        numbers = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            **dict(zip(("GROUP_RANK", "LOCAL_RANK"), divmod(rank, self.per_node), strict=True)),
            "GROUP_WORLD_SIZE": self.nodes,
            "LOCAL_WORLD_SIZE": self.per_node,
            "MASTER_PORT": 29500,
        }
        return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in numbers.items()}}


@dataclass(frozen=True)
class Assignment:
    profile: Profile
    label: str
    rank: int
    steps: int | None
    gpus: int | None
    shared: Path
    address: str
    serve: bytes  # a pickled function, to call once Triton is imported
    function: bytes | None  # that of a `Call`
    counts_compilers: bool


@functools.cache
def assignment() -> Assignment:
    return pickle.loads(Path(os.environ[ASSIGNMENT]).read_bytes())  # type: ignore[no-any-return]


class Started(NamedTuple):
    """A process has imported Triton."""

    software: Software


class Returned(NamedTuple):
    """The function of a `Call` has. If it fails, its error is sent."""

    value: Any


class Compiling(NamedTuple):
    is_on: bool


class Building(NamedTuple):
    label: str
    is_done: bool


class Graphs(NamedTuple):
    entries: list[tuple[str, str]]
    refusals: list[str]


class Traced(NamedTuple):
    """A frame that is not stored, and why."""

    text: str


class Decision(NamedTuple):
    """An entry that a build has used: a result of tuning, or a part of a module."""

    kind: str
    key: str


class Untimed(NamedTuple):
    what: str


class Kernel(NamedTuple):
    """One that was looked up."""

    key: str


class Note(NamedTuple):
    text: str


class Peak(NamedTuple):
    size: int


class Step(NamedTuple):
    number: int


class Stop(NamedTuple):
    """The process sleeps from now on."""

    why: str


class Serving(NamedTuple):
    """The command is a server, which is starting or has just answered a request."""


class Served(NamedTuple):
    """It has had all its requests. If it answered none, `what` says why."""

    requests: int
    what: str
