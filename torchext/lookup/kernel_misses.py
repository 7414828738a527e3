"""Why a kernel was not in the store, found by comparing it with those of the same name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torchext.bundle import Bundle
from torchext.compiler.recipe import SAME_BUT_OPTIONS, SAME_NAME, Identity, Recipe
from torchext.errors import BundleError, PackError
from torchext.job.journal import warn_once, was_missed
from torchext.job.misses import (
    DAMAGED,
    FLUSHES_DENORMALS,
    NEVER_SEEN,
    NO_SUCH_TARGET,
    OTHER_OPTION,
    OTHER_SOURCE,
    OTHER_SPECIALISATION,
    OTHER_TRITON_BUILD,
)
from torchext.keys.withholding import TORCHS, digested
from torchext.store import Store
from torchext.store.entry import KERNELS, RECIPES

_COMPARED = 16  # an autotuned kernel can have thousands of namesakes
_SHOWN = 4
_MOST_VALUES = 6  # of one constant, powers of two aside
_values: dict[tuple[str, str], set[float]] = {}


def warn_of_changing_constants(name: str, constants: Mapping[str, Any]) -> None:
    """No pack can hold a kernel whose constexpr is a length or a scale. An autotuner's blocks are no such."""
    for argument, value in constants.items():
        if type(value) is float or (type(value) is int and value.bit_count() > 1):
            (seen := _values.setdefault((name, argument), set())).add(value)
            if len(seen) == _MOST_VALUES:
                warn_once(
                    f"{name} is compiled again for each value of its constexpr {argument}, so far "
                    f"{', '.join(map(str, sorted(seen)))}. Make it a run-time argument, or round it up.",
                    topic=f"{name} {argument}",
                )


def explain(wanted: Identity, target: str, store: Store) -> tuple[str, str]:
    """The reason and its evidence."""
    if store.was_damaged(KERNELS, wanted.key):
        return DAMAGED, "its entry failed its checksum"
    present: set[str] = set()
    for data in store.find(KERNELS, wanted.key):
        try:
            present.update(Bundle.from_bytes(data).answered)
        except BundleError as error:
            return DAMAGED, error.message
    if target in present:  # and yet it was not served
        return FLUSHES_DENORMALS, "an earlier torchext had clang flush them, and this Triton does not"
    if present:
        return (
            NO_SUCH_TARGET,
            f"this GPU is {target}, and the kernel is built for {', '.join(sorted(present))}",
        )
    for digits in (SAME_BUT_OPTIONS, SAME_NAME):
        if namesakes := list(islice(_neighbours(wanted, digits, store), _COMPARED)):
            _, reason, detail = min(_compare(wanted, other) for other in namesakes)
            return reason, detail
    for pack in store.packs:
        if (theirs := pack.manifest.software.triton) and theirs != wanted.triton:
            return OTHER_TRITON_BUILD, f"{wanted.triton} here, {theirs} in {pack.name}"
    return NEVER_SEEN, ""


def _neighbours(wanted: Identity, digits: int, store: Store) -> Iterator[Identity]:
    for key in store.keys(RECIPES, wanted.key[:digits]):
        if key != wanted.key and not was_missed(key) and (data := store.get(RECIPES, key)):
            with suppress(PackError):
                yield Recipe.from_bytes(data).identity


def _compare(wanted: Identity, other: Identity) -> tuple[tuple[int, int], str, str]:
    """How far apart the two are, for choosing the nearest, then the reason and the evidence."""
    if wanted.triton != other.triton:
        return (3, 0), OTHER_TRITON_BUILD, f"{wanted.triton} here, {other.triton} when it was built"
    if wanted.source != other.source:
        return (2, 0), OTHER_SOURCE, "its code, a callee or a value that it reads has changed"
    arguments = _differences(wanted.specialisation, other.specialisation)
    options = _differences({**wanted.variables, **wanted.options}, {**other.variables, **other.options})
    changes = arguments + options
    detail = "; ".join(changes[:_SHOWN]) + (f"; {len(changes) - _SHOWN} more" if changes[_SHOWN:] else "")
    return (bool(arguments), len(changes)), OTHER_SPECIALISATION if arguments else OTHER_OPTION, detail


def _differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "the default" if value is None else TORCHS.shown(str(value))[:80]

    return [
        f"{name} is {shown(here.get(name))} here, and was {shown(there.get(name))}"
        for name in dict.fromkeys([*here, *there])
        if digested(str(here.get(name))) != digested(str(there.get(name)))
    ]
