"""Profiles: a target with the device properties that Inductor reads."""

from dataclasses import dataclass, field, replace

from torchext.targets.builds import Builds
from torchext.targets.processors import TARGETS, TargetId


@dataclass(frozen=True)
class Profile:
    """Two profiles are equal when Inductor cannot tell them apart, whatever they are called."""

    name: str = field(compare=False)
    target: str
    compute_units: int  # as HIP reports them: one die of an MI250, and pairs of units on RDNA
    lds: int
    wave_size: int = 64
    registers: int = 65536  # regs_per_multiprocessor; some installations report 131072 for the same GPU
    threads_per_unit: int = 2048
    threads_per_block: int = 1024
    builds: Builds = field(default=Builds(), compare=False)  # known only for a profile taken from a node

    @property
    def identity(self) -> str:
        """The text that stands for this profile in a key. Equal profiles have equal identities."""
        return (
            f"{self.target} units={self.compute_units} lds={self.lds} wave={self.wave_size} "
            f"registers={self.registers} threads={self.threads_per_unit}/{self.threads_per_block}"
        )


def _profile(name: str, target: str, compute_units: int) -> Profile:
    return Profile(name, target, compute_units, TARGETS[target].lds, TARGETS[target].wave_size)


# The commonest GPU of each target comes first: a bare target stands for it.
PROFILES = {
    profile.name: profile
    for profile in (
        _profile("mi100", "gfx908", 120),
        _profile("mi250", "gfx90a", 104),
        _profile("mi210", "gfx90a", 104),
        _profile("mi250x", "gfx90a", 110),
        _profile("mi300x", "gfx942", 304),
        _profile("mi325x", "gfx942", 304),
        _profile("mi300a", "gfx942", 228),
        _profile("mi308x", "gfx942", 80),
        _profile("mi355x", "gfx950", 256),
        _profile("mi350x", "gfx950", 256),
        _profile("rx7900xtx", "gfx1100", 48),
        _profile("rx9070xt", "gfx1201", 32),
    )
}


def commonest_profile(target: str) -> Profile:
    return next(profile for profile in PROFILES.values() if profile.target == target)


def profile_of_device(target_id: str, compute_units: int, **properties: int) -> Profile:
    """The exact profile of a device, under a known GPU's name where it equals one.

    `properties` are further fields of `Profile`; those left out are the target's usual ones.
    A processor outside TARGETS gets a profile too, so that a node with one can still be served.
    """
    target = TargetId.parse(target_id).processor
    usual = commonest_profile(target) if target in TARGETS else Profile(target, target, 0, 64 * 1024)
    exact = replace(usual, name=f"{target}-{compute_units}cu", compute_units=compute_units, **properties)  # type: ignore[arg-type]
    return next((known for known in PROFILES.values() if known == exact), exact)
