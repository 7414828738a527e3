"""One target's code object, with what it takes to launch it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The name and Triton type of each run-time argument, without the hidden ones. A type may end in what the
# code assumes of the value: ":16" for a multiple of 16, ":2g" for a tensor with under 2 GiB of storage.
Signature = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Launch:
    symbol: str
    warps: int
    wave_size: int
    lds: int  # dynamic bytes
    scratch: int = 0  # bytes of global scratch for each program
    scratch_align: int = 1
    cooperative: bool = False

    @property
    def threads(self) -> int:
        return self.warps * self.wave_size


@dataclass(frozen=True)
class Slice:
    target: str
    code: bytes = field(repr=False)
    launch: Launch
    producer: str
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
