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

    @property
    def version(self) -> tuple[int, int, int]:
        """Major, minor and stepping: gfx90a is 9.0.10."""
        return int(self.name[3:-2]), int(self.name[-2], 16), int(self.name[-1], 16)


_CDNA_FEATURES = ("sramecc", "xnack")
TARGETS = {
    target.name: target
    for target in (
        Target("gfx908", 64, 64 * 1024, _CDNA_FEATURES, instinct=True),
        Target("gfx90a", 64, 64 * 1024, _CDNA_FEATURES, instinct=True),
        Target("gfx942", 64, 64 * 1024, _CDNA_FEATURES, instinct=True),
        Target("gfx950", 64, 160 * 1024, _CDNA_FEATURES, instinct=True),
        Target("gfx1100", 32, 64 * 1024, (), instinct=False),
        Target("gfx1201", 32, 64 * 1024, (), instinct=False),
    )
}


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
