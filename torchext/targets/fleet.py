"""From the lists that people type, or inherit, to the profiles of a fleet."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

from torchext import settings
from torchext.errors import UsageError, nearest
from torchext.targets.processors import TARGETS, TargetId
from torchext.targets.profile_file import read_profile
from torchext.targets.profiles import PROFILES, Profile, commonest_profile

Arch = str | os.PathLike[str] | Profile
Archs = Arch | Iterable[Arch]

_DEFAULT = ("mi250", "mi300x")
_FAMILIES = {"mi200": "mi250", "mi300": "mi300x", "mi325": "mi325x", "mi350": "mi350x", "mi355": "mi355x"}


def parse_archs(archs: Archs) -> tuple[Profile, ...]:
    """The distinct profiles that `archs` names: GPUs, targets, target IDs and profile files."""
    profiles = _distinct(map(_parse_arch, _split(archs)))
    if not profiles:
        raise UsageError("the list of architectures is empty", hint="name some, such as mi250,mi300x")
    return profiles


def named_fleet(archs: Archs | None = None) -> tuple[Profile, ...]:
    """The profiles that the user asked for by argument or in TORCHEXT_ARCHS, if any."""
    if archs is not None:
        return parse_archs(archs)
    if (listed := settings.text(settings.ARCHS)) is None:
        return ()
    try:
        return parse_archs(listed)
    except UsageError as error:
        raise UsageError(
            f"{settings.ARCHS}: {error.message}", evidence=error.evidence, hint=error.hint
        ) from None


def choose_fleet(
    archs: Archs | None = None,
    *,
    inherited: Iterable[tuple[str, Callable[[], Iterable[str]]]] = (),
    local: Iterable[Profile] = (),
) -> tuple[Profile, ...]:
    """The first source that names any profile, with this node's own GPUs added.

    The sources are `archs`, TORCHEXT_ARCHS, PYTORCH_ROCM_ARCH, each (origin, read) of `inherited`,
    and the default. The inherited lists were written for other tools, so unknown names are skipped.
    """
    chosen = named_fleet(archs)
    chosen = chosen or _parse_inherited("PYTORCH_ROCM_ARCH", [os.environ.get("PYTORCH_ROCM_ARCH", "")])
    for origin, read in inherited:
        chosen = chosen or _parse_inherited(origin, read())
    return _distinct([*(chosen or parse_archs(_DEFAULT)), *local])


def targets_of(profiles: Iterable[Profile]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(profile.target for profile in profiles))


def _distinct(profiles: Iterable[Profile]) -> tuple[Profile, ...]:
    found: dict[Profile, Profile] = {}
    for profile in profiles:
        # A node's own file says more than an equal GPU name does: it names the node's builds.
        if profile not in found or (profile.builds.torch and not found[profile].builds.torch):
            found[profile] = profile
    return tuple(found.values())


def _split(archs: Archs) -> Iterator[Arch]:
    if isinstance(archs, str):
        for item in re.split(r"[,;\n]", archs):
            item = item.strip(" \t\r'\"[]")
            yield from [item] if _is_path(item) and os.path.isfile(item) else item.split()
    elif isinstance(archs, os.PathLike | Profile):
        yield archs
    elif isinstance(archs, Iterable) and not isinstance(archs, bytes):
        for arch in archs:
            yield from _split(arch)
    else:
        raise UsageError(f"{archs!r} is not an architecture", hint="give names, such as ['mi250', 'gfx942']")


def _is_path(item: str) -> bool:
    return os.sep in item or item.lower().endswith(".json")


def _parse_arch(arch: Arch) -> Profile:
    if isinstance(arch, Profile):
        return arch
    if not isinstance(arch, str) or _is_path(arch):
        return read_profile(os.path.expanduser(arch))
    requested = TargetId.parse(arch)
    name = re.sub(r"[-_]", "", requested.processor)
    profile = commonest_profile(name) if name in TARGETS else PROFILES.get(_FAMILIES.get(name, name))
    if profile is None:
        if os.path.isfile(arch):
            return read_profile(arch)
        guess = nearest(name, [*TARGETS, *PROFILES])
        raise UsageError(
            f"unknown architecture {arch!r}",
            evidence=[f"GPUs: {', '.join(PROFILES)}", f"targets: {', '.join(TARGETS)}"],
            hint=f"did you mean {guess}?" if guess else None,
        )
    for feature, _ in requested.features:
        if feature not in TARGETS[profile.target].features:
            raise UsageError(f"{profile.target} has no {feature} setting", hint=f"ask for {name} alone")
    return profile


def _parse_inherited(origin: str, names: Iterable[str]) -> tuple[Profile, ...]:
    profiles, skipped = [], []
    for name in _split(names):
        try:
            profiles.append(_parse_arch(name))
        except UsageError:
            skipped.append(str(name))
    if skipped:
        warnings.warn(f"torchext does not build for {', '.join(skipped)}, named in {origin}", stacklevel=2)
    return _distinct(profiles)
