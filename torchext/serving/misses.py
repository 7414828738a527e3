"""Why a kernel was not in the store, found by comparing it with those of the same name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torchext.bundle import Bundle
from torchext.compiler.recipe import SAME_BUT_OPTIONS, SAME_NAME, Identity, Recipe
from torchext.errors import BundleError, PackError
from torchext.job.misses import (
    DAMAGED,
    LEFT_TO_TRITON,
    NEVER_SEEN,
    NO_SUCH_TARGET,
    OTHER_OPTION,
    OTHER_SOURCE,
    OTHER_SPECIALISATION,
    OTHER_TRITON_BUILD,
)
from torchext.store import Store
from torchext.store.entry import KERNELS, RECIPES

HINTS = {
    DAMAGED: "torchext verify tells whether a pack is intact; a cache mends itself without strict",
    NO_SUCH_TARGET: "torchext build PACK --arch {target} -o PACK",
    OTHER_OPTION: "build with the options and variables that this job uses",
    OTHER_SPECIALISATION: "build with this job's dtypes and shapes, or record it: torchext run -- COMMAND",
    OTHER_SOURCE: "build again from the code that this job runs",
    OTHER_TRITON_BUILD: "build the pack in this node's image",
    NEVER_SEEN: "record this job once without strict, with torchext run -- COMMAND, and build its cache",
    LEFT_TO_TRITON: "run without strict",
}

_COMPARED = 16  # an autotuned kernel can have thousands of namesakes
_SHOWN = 4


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
    if present:
        return (
            NO_SUCH_TARGET,
            f"this GPU is {target}, and the kernel is built for {', '.join(sorted(present))}",
        )
    for digits in (SAME_BUT_OPTIONS, SAME_NAME):
        if namesakes := list(islice(neighbours(wanted, digits, store), _COMPARED)):
            _, reason, detail = min(_compare(wanted, other) for other in namesakes)
            return reason, detail
    for pack in store.packs:
        if (theirs := pack.manifest.software.triton) and theirs != wanted.triton:
            return OTHER_TRITON_BUILD, f"{wanted.triton} here, {theirs} in {pack.name}"
    return NEVER_SEEN, ""


def neighbours(wanted: Identity, digits: int, store: Store) -> Iterator[Identity]:
    for key in store.keys(RECIPES, wanted.key[:digits]):
        if key != wanted.key and (data := store.get(RECIPES, key)):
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
        return "the default" if value is None else f"{value!s:.80}"

    return [
        f"{name} is {shown(here.get(name))} here, and was {shown(there.get(name))}"
        for name in dict.fromkeys([*here, *there])
        if here.get(name) != there.get(name)
    ]
