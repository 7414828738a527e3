"""Profiles: a target with the device properties that Inductor reads."""

import re
from dataclasses import dataclass, field, replace

from torchext.targets.installed import Software
from torchext.targets.processors import TargetId, target_like

_SIMDS = 4  # in what HIP calls a compute unit
_IDENTITY = re.compile(r"(\w+) units=(\d+) lds=(\d+) wave=(\d+) threads=(\d+)/(\d+)")
# Each has the identity of a commoner GPU. Libraries have tuned configs for each, and choose by the name.
_TWINS = ("mi210", "mi325x", "mi350x")


def twin_named(name: str) -> str:
    """What sets a GPU of this name apart from others of its identity. For the commonest, nothing does."""
    return name if name in _TWINS else ""


@dataclass(frozen=True, eq=False)
class Profile:
    """Inductor writes the same code for profiles of one identity. They are equal unless one is a twin."""

    name: str
    target: str
    compute_units: int  # as HIP reports them: one die of an MI250, and pairs of units on RDNA
    lds: int
    wave_size: int = 64
    # Older releases of ROCm report half as many for the same GPU. It changes no code, only the configs tried.
    registers: int = 65536
    threads_per_unit: int = 2048
    threads_per_block: int = 1024
    software: Software = field(default=Software())  # known only if taken from a node

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and (self.identity, self.twin) == (other.identity, other.twin)

    def __hash__(self) -> int:
        return hash(self.identity)

    @property
    def twin(self) -> str:
        return twin_named(self.name)

    @property
    def identity(self) -> str:
        """The text that stands for this profile in a key. Equal profiles have equal identities."""
        return (
            f"{self.target} units={self.compute_units} lds={self.lds} wave={self.wave_size} "
            f"threads={self.threads_per_unit}/{self.threads_per_block}"
        )


def without_registers(identity: str) -> str:
    """Today's form of an identity. Those in the earliest packs hold a figure for registers."""
    return re.sub(r" registers=\d+", "", identity)


def profile_of_identity(name: str, identity: str) -> Profile | None:
    if not (match := _IDENTITY.fullmatch(identity)):
        return None
    units, lds, wave_size, *threads = map(int, match.groups()[1:])
    registers = _profile(name, match[1], units).registers
    return Profile(name, match[1], units, lds, wave_size, registers, threads[0], threads[1])


def _profile(name: str, processor: str, compute_units: int) -> Profile:
    target = target_like(processor)
    lanes = _SIMDS * target.wave_size
    return Profile(
        name,
        processor,
        compute_units,
        target.lds,
        target.wave_size,
        lanes * target.vgprs,
        lanes * target.waves,
    )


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
        # A partition has four, two or one of the MI300X's eight dies.
        _profile("mi300x-dpx", "gfx942", 152),
        _profile("mi300x-qpx", "gfx942", 76),
        _profile("mi300x-cpx", "gfx942", 38),
        _profile("mi355x", "gfx950", 256),
        _profile("mi350x", "gfx950", 256),
        _profile("mi455x", "gfx1250", 256),
        _profile("rx7900xtx", "gfx1100", 48),
        _profile("rx7800xt", "gfx1101", 30),
        _profile("radeon890m", "gfx1150", 8),
        _profile("radeon8060s", "gfx1151", 20),
        _profile("rx9060xt", "gfx1200", 16),
        _profile("rx9070xt", "gfx1201", 32),
    )
}


def profile_of_device(target_id: str, compute_units: int, called: str = "", **properties: int) -> Profile:
    """The exact profile of a device, under a known GPU's name where it equals one.

    `called` is the driver's name for it, which tells twins apart.
    `properties` are further fields of `Profile`; those left out are the target's usual ones.
    A processor outside TARGETS gets a profile too, so that a node with one can still be served.
    """
    target = TargetId.parse(target_id).processor
    exact = replace(_profile(f"{target}-{compute_units}cu", target, compute_units), **properties)  # type: ignore[arg-type]
    names = [name for name, known in PROFILES.items() if known.identity == exact.identity] or [exact.name]
    return replace(exact, name=max(names, key=lambda name: name.removesuffix("x") in called.lower()))
