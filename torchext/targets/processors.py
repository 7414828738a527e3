"""Targets: the processors that machine code depends on, and ROCm's IDs for them."""

import re
from dataclasses import dataclass

from torchext.errors import UsageError


@dataclass(frozen=True)
class Target:
    name: str
    wave_size: int
    lds: int  # bytes that one workgroup may use
    features: tuple[str, ...]  # the settings that a target ID may name
    instinct: bool
    vgprs: int  # in one SIMD
    waves: int  # that one SIMD holds


# From AMD's GPU specifications, comgr's table of instruction sets, and LLVM's limits on occupancy.
_CDNA_FEATURES = ("sramecc", "xnack")
TARGETS = {
    target.name: target
    for target in (
        Target("gfx908", 64, 64 * 1024, _CDNA_FEATURES, instinct=True, vgprs=256, waves=10),
        Target("gfx90a", 64, 64 * 1024, _CDNA_FEATURES, instinct=True, vgprs=512, waves=8),
        Target("gfx942", 64, 64 * 1024, _CDNA_FEATURES, instinct=True, vgprs=512, waves=8),
        Target("gfx950", 64, 160 * 1024, _CDNA_FEATURES, instinct=True, vgprs=512, waves=8),
        Target("gfx1100", 32, 64 * 1024, (), instinct=False, vgprs=1536, waves=16),
        Target("gfx1101", 32, 64 * 1024, (), instinct=False, vgprs=1536, waves=16),
        Target("gfx1150", 32, 64 * 1024, (), instinct=False, vgprs=1024, waves=16),
        Target("gfx1151", 32, 64 * 1024, (), instinct=False, vgprs=1536, waves=16),
        Target("gfx1200", 32, 64 * 1024, (), instinct=False, vgprs=1536, waves=16),
        Target("gfx1201", 32, 64 * 1024, (), instinct=False, vgprs=1536, waves=16),
        Target("gfx1250", 32, 320 * 1024, _CDNA_FEATURES, instinct=True, vgprs=1024, waves=16),
    )
}


def target_like(processor: str) -> Target:
    """The processor's own row, or for one outside TARGETS its generation's: waves have 32 from gfx10 on."""
    return TARGETS.get(processor) or TARGETS["gfx1150" if len(processor) > len("gfx900") else "gfx908"]


@dataclass(frozen=True)
class TargetId:
    """A processor with the settings it names, such as `gfx942:sramecc+:xnack-`. It need not be in TARGETS."""

    processor: str
    features: tuple[tuple[str, bool], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "TargetId":
        processor, *settings = text.strip().lower().split(":")
        features: dict[str, bool] = {}
        for setting in settings:
            match = re.fullmatch(r"(sramecc|xnack)([+-])", setting)
            if not match or match[1] in features:
                raise UsageError(
                    f"{text!r} is not a target ID",
                    hint=f"name sramecc and xnack at most once each, with a sign: {processor}:xnack-",
                )
            features[match[1]] = match[2] == "+"
        return cls(processor, tuple(sorted(features.items())))

    def __str__(self) -> str:
        return self.processor + "".join(f":{name}{'+' if on else '-'}" for name, on in self.features)
