"""Whether a graph's entry, whose key has matched, gives what a fresh compile would in this process."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from torchext.graphs import layouts, replacements, storages
from torchext.graphs.dependencies import first_changed
from torchext.graphs.entry import Entry
from torchext.graphs.key import Place
from torchext.job.misses import Reason
from torchext.keys.differences import Difference, in_words
from torchext.keys.key import GRAPH, Key
from torchext.lookup import earlier
from torchext.lookup.entries import Hit

# What these raise comes from the driver or from loading a kernel, and a compile would meet it too.
_NEAR_THE_GPU = ("triton.", "torch.cuda", "torch._inductor.runtime.triton_")


def check_graph(
    key: Key,
    place: Place,
    holds: Callable[[str], bool],
    doubts: Callable[[Any], bool],
    name: str,
    entry: Entry,
) -> Hit | Difference:
    """`holds` tries its guards. `doubts` is asked about the result of one that lists no dependencies."""
    if earlier.is_unsafe(entry):
        return earlier.TOO_OLD
    if unmet := entry.unmet_condition(place):
        return unmet
    try:
        if entry.guards and not holds(entry.guards):
            return Difference(Reason.OUTSIDE_GUARDS, f"the stored graph needs {in_words(entry.guards, key)}")
        result, assumptions = entry.load(place)
    except Exception as error:
        return damaged("cannot be read", error)
    if objection := earlier.objection(entry, key, assumptions, lambda: doubts(result)):
        return objection
    if key.stage == GRAPH and storages.matters(key, result.runtime_metadata):
        return Difference(Reason.OTHER_INPUT, "inputs that it changes or returns share a storage here")
    if wrong := layouts.first_wrong(assumptions):
        return Difference(Reason.OTHER_LAYOUT, wrong)
    compilers = replacements.INDUCTOR + (replacements.TRACERS if key.stage == GRAPH else ())
    if entry.depends is not None and (
        change := first_changed(entry.depends, replacements.in_the_compilers(compilers))
    ):
        return Difference(Reason.OTHER_MODEL, change)
    return Hit(name, entry, result)


def damaged(how: str, error: Exception) -> Difference:
    """Raises `error` if it is no fault of the entry: HIP is broken, or the GPU is full."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    from_runtime = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    if from_runtime or any(module.startswith(_NEAR_THE_GPU) for module in modules):
        raise error
    return Difference(Reason.DAMAGED, f"its entry {how}: {type(error).__name__}: {error}")
