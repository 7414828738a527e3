"""Names of AMD processors and GPUs. Pure: no torch, no Triton."""

from torchext.targets.fleet import Archs, choose_fleet, named_fleet, parse_archs, targets_of
from torchext.targets.installed import Software
from torchext.targets.processors import TARGETS, Target, TargetId, target_like
from torchext.targets.profile_file import read_profile, write_profile
from torchext.targets.profiles import (
    PROFILES,
    Profile,
    profile_of_device,
    profile_of_identity,
    twin_named,
    without_registers,
)

__all__ = [
    "PROFILES",
    "TARGETS",
    "Archs",
    "Profile",
    "Software",
    "Target",
    "TargetId",
    "choose_fleet",
    "named_fleet",
    "parse_archs",
    "profile_of_device",
    "profile_of_identity",
    "read_profile",
    "target_like",
    "targets_of",
    "twin_named",
    "without_registers",
    "write_profile",
]
