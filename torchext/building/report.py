"""What a build did."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchext.gpu.properties import DeviceProperties
from torchext.rehearsal.cluster import Cluster
from torchext.rehearsal.command import Call
from torchext.rehearsal.endings import ENDED
from torchext.sandbox.access import Refusal

_GIB = 1 << 30


@dataclass(frozen=True)
class RunReport:
    """How a source ran on one profile."""

    profile: str
    peak_memory: int  # the bytes of one GPU's tensors, on the rank with the most
    memory: int  # the bytes that the GPU has
    world_size: int = 1
    ranks: tuple[int, ...] = (0,)  # those that were traced
    steps: int = 0  # of its optimizer
    ending: str = ""  # for a command
    requests: int = 0  # that a server answered
    refused: tuple[Refusal, ...] = ()  # what it was kept from
    skipped: tuple[str, ...] = ()  # its requests to change the Hub

    @classmethod
    def of(cls, cluster: Cluster) -> "RunReport":
        runs, served = cluster.runs.values(), cluster.runs[0].served
        ended = f"it answered {served.requests} requests {served.what}" if served else ENDED
        ranks = set(cluster.runs).union(*(cluster.groups if served else ()))  # a server starts all of its own
        ended = "" if isinstance(cluster.command, Call) else ended
        return cls(
            cluster.profile.name,
            cluster.peak,
            DeviceProperties.of(cluster.profile).total_memory,
            world_size=cluster.world.size if cluster.world else len(ranks),
            ranks=tuple(sorted(ranks)),
            steps=max(run.steps for run in runs),
            ending=next((run.ending for run in runs if run.ending), ended),
            requests=served.requests if served else 0,
            refused=tuple({each.what: each for run in runs for each in run.refused}.values()),
            skipped=tuple({each: None for run in runs for each in run.skipped}),
        )

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.memory

    @property
    def shortage(self) -> str:
        return (
            f"it will not fit {self.profile}: its tensors peak at {self.peak_memory / _GIB:.1f} GiB, "
            f"and one device has {self.memory // _GIB} GiB"
        )


@dataclass(frozen=True)
class SliceReport:
    size: int
    producer: str
    built: bool  # False if the store had it


@dataclass(frozen=True)
class KernelReport:
    """One config of one kernel. A target that never runs it is in neither mapping."""

    name: str
    key: str
    slices: Mapping[str, SliceReport]
    rejections: Mapping[str, str]  # target -> why Triton's front end refuses it there


@dataclass(frozen=True)
class BuildReport:
    profiles: tuple[str, ...]
    targets: tuple[str, ...]
    codegen: str
    kernels: tuple[KernelReport, ...]
    graphs: int
    notes: tuple[str, ...]  # what was left out, and what was built otherwise than asked
    output: Path | None
    cache: Path
    seconds: float
    runs: tuple[RunReport, ...] = ()  # for a model or a command, one a profile
    log: Path | None = None  # a command's output
    frames: int = 0
    traced: tuple[str, ...] = ()  # each frame that is not stored, and why
    untimed: tuple[str, ...] = ()  # the decisions that only a GPU can take
    modules: int = 0  # libraries that the source builds at run time, for each target

    @property
    def built(self) -> int:
        """Slices compiled by this build."""
        return sum(each.built for kernel in self.kernels for each in kernel.slices.values())

    @property
    def cached(self) -> int:
        """Slices that the store already had."""
        return sum(len(kernel.slices) for kernel in self.kernels) - self.built

    def to_json(self) -> dict[str, Any]:
        paths = {name: (path := getattr(self, name)) and str(path) for name in ("output", "cache", "log")}
        return {**asdict(self), **paths, "built": self.built, "cached": self.cached}
