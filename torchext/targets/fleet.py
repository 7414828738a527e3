"""From the lists that people type, or inherit, to the profiles of a fleet."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchext import settings
from torchext.errors import UsageError, did_you_mean
from torchext.targets.processors import TARGETS, TargetId, target_like
from torchext.targets.profile_file import read_profile
from torchext.targets.profiles import PROFILES, Profile

Arch = str | os.PathLike[str] | Profile
Archs = Arch | Iterable[Arch]

_DEFAULT = ("mi250", "mi300x")
_ALIASES = {
    "mi200": "mi250",
    "mi300": "mi300x",
    "mi325": "mi325x",
    "mi350": "mi350x",
    "mi355": "mi355x",
    "mi300xspx": "mi300x",
    **{name.replace("-", ""): name for name in PROFILES},
    **{profile.target: name for name, profile in reversed(PROFILES.items())},
}
# A name of this form may well be a real processor or GPU, and then the nearest known one is another.
_MAY_BE_REAL = re.compile(
    r"gfx([678]\d|9[045]|1\d\d)[0-9a-f]|.*generic|mi(\d\d|\d{3}[a-z]?)(.px)?|(?!gf|gx|m).*"
)
_OTHER_GPU = "for another AMD GPU, give the file that `torchext doctor --write-profile FILE` writes there"


def parse_archs(archs: Archs, own: Sequence[Profile] = ()) -> tuple[Profile, ...]:
    """The distinct profiles that `archs` names: GPUs, targets, target IDs and profile files.

    A bare target stands for one of `own` that has it, or else for its commonest GPU.
    """
    profiles = _distinct(_parse_arch(arch, own) for arch in _split(archs))
    if not profiles:
        raise UsageError("the list of architectures is empty", hint="name some, such as mi250,mi300x")
    return profiles


def named_fleet(archs: Archs | None = None, own: Sequence[Profile] = ()) -> tuple[Profile, ...]:
    """The profiles that the user asked for by argument or in TORCHEXT_ARCHS, if any."""
    if archs is not None:
        return parse_archs(archs, own)
    if (listed := settings.text(settings.ARCHS)) is None:
        return ()
    try:
        return parse_archs(listed, own)
    except UsageError as error:
        raise UsageError(
            f"{settings.ARCHS}: {error.message}", evidence=error.evidence, hint=error.hint
        ) from None


def choose_fleet(
    archs: Archs | None = None,
    *,
    inherited: Iterable[tuple[str, Callable[[], Iterable[str]]]] = (),
    local: Iterable[Profile] = (),
    own: Sequence[Profile] = (),
) -> tuple[Profile, ...]:
    """The first source that names any profile, with this node's own GPUs added.

    The sources are `archs`, TORCHEXT_ARCHS, PYTORCH_ROCM_ARCH, each (origin, read) of `inherited`,
    and the default. The inherited lists were written for other tools, so unknown names are skipped.
    `own` is as for `parse_archs`.
    """
    chosen = named_fleet(archs, own)
    chosen = chosen or _parse_inherited("PYTORCH_ROCM_ARCH", [os.environ.get("PYTORCH_ROCM_ARCH", "")], own)
    for origin, read in inherited:
        chosen = chosen or _parse_inherited(origin, read(), own)
    return _distinct([*(chosen or parse_archs(_DEFAULT)), *local])


def targets_of(profiles: Iterable[Profile]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(profile.target for profile in profiles))


def _distinct(profiles: Iterable[Profile]) -> tuple[Profile, ...]:
    found: dict[Profile, Profile] = {}
    for profile in profiles:
        # A node's own file says more than an equal GPU name does: it names the node's builds.
        if profile not in found or (profile.software.torch and not found[profile].software.torch):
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


def _parse_arch(arch: Arch, own: Sequence[Profile]) -> Profile:
    if isinstance(arch, Profile):
        return arch
    if not isinstance(arch, str) or _is_path(arch):
        return read_profile(os.path.expanduser(arch))
    requested = TargetId.parse(arch)
    name = re.sub(r"[-_]", "", requested.processor)
    profile = next((each for each in own if each.target == name), PROFILES.get(_ALIASES.get(name, "")))
    if profile is None:
        if os.path.isfile(arch):
            return read_profile(arch)
        guess = None if _MAY_BE_REAL.fullmatch(name) else did_you_mean(name, [*TARGETS, *PROFILES])
        raise UsageError(
            f"unknown architecture {arch!r}",
            evidence=[f"GPUs: {', '.join(PROFILES)}", f"targets: {', '.join(TARGETS)}"],
            hint=guess or _OTHER_GPU,
        )
    for feature, _ in requested.features:
        if feature not in target_like(profile.target).features:
            raise UsageError(f"{profile.target} has no {feature} setting", hint=f"ask for {name} alone")
    return profile


def _parse_inherited(origin: str, names: Iterable[str], own: Sequence[Profile]) -> tuple[Profile, ...]:
    profiles, skipped = [], []
    for name in _split(names):
        try:
            profiles.append(_parse_arch(name, own))
        except UsageError:
            skipped.append(str(name))
    if skipped:
        warnings.warn(f"torchext has no profile for {', '.join(skipped)}, named in {origin}", stacklevel=2)
    return _distinct(profiles)
