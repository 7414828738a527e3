"""What every runner needs to know about the machine."""

import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchext.errors import UsageError
from torchext.runners.topology import visible_gpus
from torchext.targets import Archs, Profile, parse_archs

USUAL_NODE = 8  # GPUs


@dataclass(frozen=True)
class System:
    """A machine as data, so that a plan for any machine can be made, and tested, on any other."""

    found: tuple[Profile, ...] = ()  # the GPUs that are visible here
    named: tuple[Profile, ...] = ()  # the GPUs of the node that the user asked to plan for
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def gpus(self) -> tuple[Profile, ...]:
        """The GPUs to plan for."""
        return self.named or self.found

    @property
    def assumed(self) -> bool:
        """Whether the plan is for GPUs that this machine does not have."""
        return bool(self.named) and _count_like(self.named[0], self.found) < len(self.named)

    def setting(self, name: str) -> str | None:
        """What the user set a variable to. An empty one counts as unset."""
        return self.environ.get(name, "").strip() or None


def detect(arch: Archs | None = None, gpus: int | None = None) -> System:
    """This machine. With `arch`, plans are made for a node of that GPU, and `gpus` says how many it has."""
    environ = dict(os.environ)
    found = visible_gpus(environ)
    if "_TORCHEXT_VIRTUAL" in environ:  # this process belongs to a command that is being prebuilt
        from torchext.gpu.state import VirtualGpu

        found = (VirtualGpu.current.profile,) * USUAL_NODE
    if arch is None:
        if gpus is not None:
            raise UsageError("a number of GPUs was given without their kind", hint="add --arch")
        return System(found, (), environ)
    profile, *others = parse_archs(arch)
    if others:
        raise UsageError(
            f"a plan is for one kind of GPU, and {describe((profile, *others))} were named",
            hint="name one; the fleet that kernels are built for goes in TORCHEXT_ARCHS",
        )
    if gpus is not None and not 1 <= gpus <= 1024:
        raise UsageError(f"a node cannot have {gpus} GPUs", hint="give the number in one node, such as 8")
    return System(found, (profile,) * (gpus or _count_like(profile, found) or USUAL_NODE), environ)


def describe(gpus: tuple[Profile, ...]) -> str:
    counts = Counter(f"{gpu.name} ({gpu.target})" for gpu in gpus)
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "no AMD GPU"


def find_program(name: str, system: System) -> str | None:
    """`name` on PATH, or else among the scripts of this Python, whose environment need not be active."""
    path = os.pathsep.join([system.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    found = shutil.which(name, path=path)
    return os.path.abspath(found) if found else None


def _count_like(profile: Profile, gpus: tuple[Profile, ...]) -> int:
    return sum((gpu.target, gpu.compute_units) == (profile.target, profile.compute_units) for gpu in gpus)
