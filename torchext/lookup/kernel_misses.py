"""Why a kernel was not in the store, found by comparing it with those of the same name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torchext.bundle import Bundle
from torchext.compiler.recipe import SAME_BUT_OPTIONS, SAME_NAME, Identity, Recipe
from torchext.errors import BundleError, PackError
from torchext.job.journal import warn_once, was_missed
from torchext.job.misses import Reason
from torchext.keys.differences import Change, Difference, changes, first_few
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


def explain(wanted: Identity, target: str, store: Store) -> Difference:
    if store.was_damaged(KERNELS, wanted.key):
        return Difference(Reason.DAMAGED, "its entry failed its checksum")
    present: set[str] = set()
    for data in store.find(KERNELS, wanted.key):
        try:
            present.update(Bundle.from_bytes(data).answered)
        except BundleError as error:
            return Difference(Reason.DAMAGED, error.message)
    if target in present:  # and yet it was not served
        detail = "an earlier torchext had clang flush them, and this Triton does not"
        return Difference(Reason.FLUSHES_DENORMALS, detail)
    if present:
        detail = f"this GPU is {target}, and the kernel is built for {', '.join(sorted(present))}"
        return Difference(Reason.NO_SUCH_TARGET, detail)
    for digits in (SAME_BUT_OPTIONS, SAME_NAME):
        if namesakes := list(islice(_neighbours(wanted, digits, store), _COMPARED)):
            return min(_compare(wanted, other) for other in namesakes)[1]
    for pack in store.packs:
        if (theirs := pack.manifest.software.triton) and theirs != wanted.triton:
            return Difference(Reason.OTHER_TRITON_BUILD, f"{wanted.triton} here, {theirs} in {pack.name}")
    return Difference(Reason.NEVER_SEEN, "")


def _neighbours(wanted: Identity, digits: int, store: Store) -> Iterator[Identity]:
    for key in store.keys(RECIPES, wanted.key[:digits]):
        if key != wanted.key and not was_missed(key) and (data := store.get(RECIPES, key)):
            with suppress(PackError):
                yield Recipe.from_bytes(data).identity


def _compare(wanted: Identity, other: Identity) -> tuple[tuple[int, int], Difference]:
    """With how far apart the two are, for choosing the nearest."""
    if wanted.triton != other.triton:
        detail = f"{wanted.triton} here, {other.triton} when it was built"
        return (3, 0), Difference(Reason.OTHER_TRITON_BUILD, detail)
    if wanted.source != other.source:
        return (2, 0), Difference(
            Reason.OTHER_SOURCE, "its code, a callee or a value that it reads has changed"
        )
    arguments = _changes(wanted.specialisation, other.specialisation)
    found = arguments + _changes({**wanted.variables, **wanted.options}, {**other.variables, **other.options})
    reason = Reason.OTHER_SPECIALISATION if arguments else Reason.OTHER_OPTION
    return (bool(arguments), len(found)), Difference(reason, first_few(found, _SHOWN, "; "))


def _changes(here: Mapping[str, Any], there: Mapping[str, Any]) -> list[Change]:
    def shown(value: Any) -> str:
        return "the default" if value is None else TORCHS.shown(str(value))[:80]

    sides = (
        {name: digested(str(value)) for name, value in each.items() if value is not None}
        for each in (here, there)
    )
    return [Change(name, shown(here.get(name)), shown(there.get(name))) for name, *_ in changes(*sides)]
