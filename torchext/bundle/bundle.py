"""A fat kernel as plain data."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from torchext.bundle import _shim
from torchext.bundle.code_object import CodeObject
from torchext.bundle.slices import Launch, Signature, Slice
from torchext.bundle.writer import DEVICE_ID_PREFIX, HOST_ID, write_bundle, write_host_entry
from torchext.errors import BundleError


@dataclass(frozen=True)
class Bundle:
    """A kernel's slices, sorted by target.

    `rejections` holds, by target, a compile-time failure that is served as itself. A `foreign` bundle is
    another tool's: its launch values are guesses, so it can be inspected but not launched or written.
    """

    name: str
    signature: Signature
    slices: tuple[Slice, ...]
    rejections: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    foreign: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "slices", tuple(sorted(self.slices, key=lambda item: item.target)))

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple([item.target for item in self.slices])

    @property
    def answered(self) -> tuple[str, ...]:
        """The targets that have a slice, or a refusal by Triton."""
        return (*self.targets, *self.rejections)

    def select(self, device_target_id: str) -> Slice | None:
        """The slice that a GPU such as `gfx942:sramecc+:xnack-` runs."""
        index = _shim.select_target(self.targets, device_target_id)
        return None if index is None else self.slices[index]

    def merge(self, other: "Bundle") -> "Bundle":
        """Both bundles' targets. Where both have a slice or a rejection for one, `other` wins."""
        kept = self._where(lambda target: target not in other.answered)
        if kept.slices and other.slices and kept.signature != other.signature:
            raise BundleError(
                f"two bundles of {other.name} take different arguments, and cannot be merged",
                evidence=[f"{', '.join(side.targets)}: {side.signature}" for side in (kept, other)],
            )
        return Bundle(
            other.name,
            kept.signature if kept.slices else other.signature,
            kept.slices + other.slices,
            {**kept.rejections, **other.rejections},
            foreign=self.foreign or other.foreign,
        )

    def only(self, targets: Iterable[str]) -> "Bundle":
        """The slices and rejections of these targets. A bare processor keeps its variants too."""
        wanted = set(targets)
        return self._where(lambda target: target in wanted or target.partition(":")[0] in wanted)

    def _where(self, keeps: Callable[[str], bool]) -> "Bundle":
        return replace(
            self,
            slices=tuple(item for item in self.slices if keeps(item.target)),
            rejections={target: why for target, why in self.rejections.items() if keeps(target)},
        )

    def entries(self) -> list[tuple[str, bytes]]:
        """The ID and the content of each entry, in the order in which the bundler is given them."""
        if self.foreign:
            raise BundleError(f"{self.name} was bundled by another tool, and torchext cannot write it again")
        notes = {
            "slices": {item.target: [item.producer, dict(item.metadata)] for item in self.slices},
            "rejections": {target: dict(why) for target, why in self.rejections.items()},
        }
        host = write_host_entry(
            [
                ("name", self.name),
                *(("argument", *argument) for argument in self.signature),
                *(("slice", item.target, *astuple(item.launch)) for item in self.slices),
                ("notes", json.dumps(notes, sort_keys=True, separators=(",", ":"))),
            ]
        )
        return [(HOST_ID, host), *((DEVICE_ID_PREFIX + item.target, item.code) for item in self.slices)]

    def to_bytes(self) -> bytes:
        data = write_bundle(self.entries())
        _shim.read_bundle(data)  # nothing is written that the reader would refuse
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> "Bundle":
        """Checks the container and the host entry, not the code. Bytes after the last entry are ignored."""
        try:
            name, signature, entries, text = _shim.read_bundle(bytes(data))
            if text is not None:
                notes = json.loads(text)
                slices = [
                    _slice(target, code, Launch(*launch), *notes["slices"][target])
                    for target, code, launch in entries
                ]
                rejections = {target: _rejection(why) for target, why in notes["rejections"].items()}
                return cls(name, signature, tuple(slices), rejections)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise BundleError("the bundle's host entry is damaged", evidence=[repr(error)[:200]]) from None
        slices = [_foreign_slice(target, code) for target, code, _ in entries]
        name = next((item.launch.symbol for item in slices if item.launch.symbol), "unnamed")
        return cls(name, (), tuple(slices), foreign=True)


def _slice(target: str, code: bytes, launch: Launch, producer: Any, metadata: Any) -> Slice:
    if not isinstance(producer, str) or not isinstance(metadata, dict):
        raise TypeError(f"the notes on {target} are not a producer and its metadata")
    return Slice(target, code, launch, producer, metadata)


def _rejection(why: Any) -> dict[str, str]:
    if not all(isinstance(value, str) for value in why.values()):
        raise TypeError("a rejection holds something other than text")
    return dict(why)


def _foreign_slice(target: str, code: bytes) -> Slice:
    """Other tools also bundle bitcode, SPIR-V and code objects with no kernel."""
    unknown = Launch("", 0, 0, 0)
    try:
        parsed = CodeObject.parse(code)
    except BundleError:
        return Slice(target, code, unknown, "unknown")
    launches = (
        Launch(kernel.symbol, kernel.max_workgroup_size // kernel.wave_size, kernel.wave_size, 0)
        for kernel in parsed.kernels
    )
    return Slice(target, code, next(launches, unknown), parsed.producer or "unknown")
