"""What a build did."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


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

    @property
    def built(self) -> int:
        """Slices compiled by this build."""
        return sum(each.built for kernel in self.kernels for each in kernel.slices.values())

    @property
    def cached(self) -> int:
        """Slices that the store already had."""
        return sum(len(kernel.slices) for kernel in self.kernels) - self.built

    def to_json(self) -> dict[str, Any]:
        paths = {"output": self.output and str(self.output), "cache": str(self.cache)}
        return {**asdict(self), **paths, "built": self.built, "cached": self.cached}
