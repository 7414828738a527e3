"""Why no stored graph matched, in words that a person can act on."""

import re
import textwrap
import traceback
from collections.abc import Iterator, Mapping
from itertools import islice

import torch

from torchext.graphs.entry import Entry
from torchext.graphs.inspection import graph_name
from torchext.graphs.key import GraphKey
from torchext.job import misses
from torchext.job.misses import Miss
from torchext.store import Store
from torchext.targets import without_registers

_MOST_READ = 48  # entries, of each of the two searches
_MOST_NAMED = 3
# What these raise comes from the driver or from loading a kernel, and a compile would meet it too.
_NEAR_THE_GPU = ("triton.", "torch.cuda", "torch._inductor.runtime.triton_")


def graph_miss(reason: str, detail: str) -> Miss:
    return Miss("graph", graph_name(), reason, detail)


def explain(key: GraphKey, store: Store, own_kind: str) -> Miss:
    """How `key` differs from the nearest stored one."""
    kinds = sorted((kind for kind in store.kinds() if kind.startswith("graphs/")), key=own_kind.__ne__)
    # Dynamic shapes and types add operations, so the same model can be in another family.
    near = list(_stored_keys(store, kinds, key.family)) or list(_stored_keys(store, kinds, ""))
    if not near:
        return graph_miss(misses.NEVER_SEEN, "no pack or cache holds a graph")
    found = min((list(differences(key, other)) for other in near), key=_distance)
    if not found:
        return graph_miss(misses.NEVER_SEEN, "another process has only just stored it")
    return graph_miss(found[0].reason, "; ".join(miss.detail for miss in found))


def differences(here: GraphKey, stored: GraphKey) -> Iterator[Miss]:
    """The most telling difference comes first."""
    for name, build in here.builds.items():
        if build != stored.builds.get(name):
            # Nothing else is comparable between two builds.
            yield graph_miss(
                misses.OTHER_SOFTWARE[name], f"{name} is {build} here, and was {stored.builds.get(name)}"
            )
            return
    if here.gpu != without_registers(stored.gpu):
        yield graph_miss(
            misses.OTHER_GPU, f"built for {stored.profile} ({stored.gpu}), not {here.profile} ({here.gpu})"
        )
    options = list(_option_differences(here.options, stored.options))
    graph = _graph_difference(here, stored)
    # A setting such as autocast changes the graph as well, and is then the cause.
    if graph and not (options and graph.reason == misses.OTHER_MODEL and _same_inputs(here, stored)):
        yield graph
    if options:
        more = [f"and {len(options) - _MOST_NAMED} more"] if len(options) > _MOST_NAMED else []
        yield graph_miss(misses.OTHER_OPTION, ", ".join(options[:_MOST_NAMED] + more))


def is_fault_of_gpu(error: Exception) -> bool:
    """Whether a graph failed to load through no fault of its entry: HIP is broken, or the GPU is full."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    from_runtime = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return from_runtime or any(module.startswith(_NEAR_THE_GPU) for module in modules)


def in_words(guards: str, key: GraphKey) -> str:
    """Guards number the graph's symbolic sizes; this names them."""
    sizes = {
        f"L['t{n}']": item.name for n, item in enumerate(i for i in key.described if i.dtype == "SymInt")
    }
    named = re.sub(r"L\['t\d+'\]", lambda match: sizes.get(match[0], match[0]), guards)
    return textwrap.shorten(named, 400)


def _graph_difference(here: GraphKey, stored: GraphKey) -> Miss | None:
    if (here.model, here.inputs) == (stored.model, stored.inputs):
        return None
    ours, theirs = ([item for item in key.described if item.shape] for key in (here, stored))
    if [item.name for item in ours] != [item.name for item in theirs]:
        return graph_miss(
            misses.OTHER_MODEL,
            f"it takes other tensors than the nearest stored graph ({len(ours)}, {len(theirs)})",
        )
    if here.family != stored.family and not any("_parameters[" in item.name for item in ours):
        return graph_miss(misses.OTHER_MODEL, "no stored graph calls the same operations")
    for field, reason in (
        ("dtype", misses.OTHER_DTYPE),
        ("shape", misses.OTHER_SHAPE),
        ("rest", misses.OTHER_INPUT),
    ):
        for mine, its in zip(ours, theirs, strict=True):
            if (value := getattr(mine, field)) != (was := getattr(its, field)):
                is_weight = "_parameters[" in mine.name and field == "shape"
                name = mine.name.replace("._modules", "").replace("._parameters", "").replace("._buffers", "")
                return graph_miss(
                    misses.OTHER_MODEL if is_weight else reason, f"{name} is {value} here, and was {was}"
                )
    return graph_miss(
        misses.OTHER_MODEL, "it computes something else than the stored graph with the same inputs"
    )


def _same_inputs(here: GraphKey, stored: GraphKey) -> bool:
    return here.inputs == stored.inputs and here.family == stored.family


def _option_differences(here: Mapping[str, str], stored: Mapping[str, str]) -> Iterator[str]:
    for name in sorted({*here, *stored}):
        value, was = here.get(name, "unset"), stored.get(name, "unset")
        if value != was:
            yield f"{name} differs" if "#" in (value[0], was[0]) else f"{name} is {value} here, and was {was}"


def _distance(found: list[Miss]) -> tuple[bool, int]:
    return any(miss.reason == misses.OTHER_MODEL for miss in found), len(found)


def _stored_keys(store: Store, kinds: list[str], prefix: str) -> Iterator[GraphKey]:
    names = ((kind, name) for kind in kinds for name in store.keys(kind, prefix))
    for kind, name in islice(names, _MOST_READ):
        if entry := Entry.from_bytes(store.get(kind, name) or b""):
            yield entry.key
