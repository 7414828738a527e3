"""Why no stored graph matched, in words that a person can act on."""

import re
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch

from torchext.graphs.entry import Entry
from torchext.graphs.inspection import graph_name
from torchext.graphs.key import GraphKey
from torchext.graphs.options import known_choices, other_options
from torchext.graphs.released_keys import TOO_OLD
from torchext.job import journal, misses
from torchext.job.misses import Miss
from torchext.store import Store
from torchext.targets import without_registers

_MOST_READ = 48  # entries, of each of the two searches
_MOST_NAMED = 3
_MOST_OPTIONS = 8  # others follow from the one that was typed, and must not hide it
# What these raise comes from the driver or from loading a kernel, and a compile would meet it too.
_NEAR_THE_GPU = ("triton.", "torch.cuda", "torch._inductor.runtime.triton_")


def graph_miss(reason: str, detail: str) -> Miss:
    return Miss("graph", graph_name(), reason, detail)


def explain(
    key: GraphKey,
    earlier: Callable[[], GraphKey],
    released: Callable[[], GraphKey | None],
    store: Store,
    own_kind: str,
) -> Miss:
    """How `key` differs from the nearest one that was stored before this job."""
    kinds = sorted((kind for kind in store.kinds() if kind.startswith("graphs/")), key=own_kind.__ne__)
    # Dynamic shapes and types add operations, so the same model can be in another family.
    near = list(_stored_keys(store, kinds, key.family, key)) or list(_stored_keys(store, kinds, "", key))
    if not near:
        what = f"a lowered {key.stage} graph" if key.stage in ("forward", "backward") else "a graph"
        return graph_miss(misses.NEVER_SEEN, f"no pack or cache held {what} when this job began")
    first = key if all(other.stage for other in near) else released()
    if first is None and not (near := [other for other in near if other.stage]):
        return graph_miss(misses.NEVER_SEEN, TOO_OLD)

    def in_form_of(other: GraphKey) -> GraphKey:
        return key if other.edition == key.edition else earlier() if other.stage else first or key

    found = min(
        (list(differences(in_form_of(other), other, store.has_command)) for other in near), key=_distance
    )
    if not found:
        return graph_miss(misses.NEVER_SEEN, "another process has only just stored it")
    return graph_miss(found[0].reason, "; ".join(miss.detail for miss in found))


def differences(here: GraphKey, stored: GraphKey, by_command: bool = False) -> Iterator[Miss]:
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
    # A setting such as autocast changes the graph as well, and is then the cause.
    weights = {item.name for item in here.described if "_parameters[" in item.name}
    is_related = here.family == stored.family or any(item.name in weights for item in stored.described)
    if is_related and (choices := list(known_choices(here.options, stored.options, by_command))):
        yield graph_miss(misses.OTHER_OPTION, "; ".join(choices))
        return
    options = list(other_options(here.options, stored.options))
    if not stored.stage and (added := sorted(here.options.keys() - stored.options.keys())):
        options = [f"an earlier torchext left {_first_few(added)} out of its key; build it again"]
    graph = _graph_difference(here, stored)
    if graph and not (options and graph.reason == misses.OTHER_MODEL and _same_inputs(here, stored)):
        yield graph
    if options and (is_related or not graph or graph.reason != misses.OTHER_MODEL):
        yield graph_miss(misses.OTHER_OPTION, _first_few(options, _MOST_OPTIONS))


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
    tensors = _one_sided([_short(item.name) for item in ours], [_short(item.name) for item in theirs])
    calls = _one_sided(here.operations, stored.operations) if stored.operations else ""
    if len(ours) != len(theirs):
        return graph_miss(
            misses.OTHER_MODEL, f"it takes other tensors than the nearest stored graph: {tensors}"
        )
    if here.family != stored.family and (tensors or not any("_parameters[" in item.name for item in ours)):
        evidence = "; ".join(filter(None, [calls, tensors]))
        return graph_miss(
            misses.OTHER_MODEL, f"no stored graph calls the same operations{evidence and ': '}{evidence}"
        )
    for field, reason in (
        ("dtype", misses.OTHER_DTYPE),
        ("shape", misses.OTHER_SHAPE),
        ("rest", misses.OTHER_INPUT),
    ):
        for mine, its in zip(ours, theirs, strict=True):
            if (value := getattr(mine, field)) != (was := getattr(its, field)):
                is_weight = "_parameters[" in mine.name and field == "shape"
                other = "was" if mine.name == its.name else f"{_short(its.name)}, in its place, was"
                return graph_miss(
                    misses.OTHER_MODEL if is_weight else reason,
                    f"{_short(mine.name)} is {value} here, and {other} {was}",
                )
    if here.model == stored.model:
        return graph_miss(
            misses.OTHER_INPUT, "an input that is no tensor differs, or what kind of tensor one is"
        )
    detail = "it computes something else than the stored graph with the same inputs"
    return graph_miss(
        misses.OTHER_MODEL, f"{detail}: {calls or tensors or 'an argument or a constant differs'}"
    )


def _short(name: str) -> str:
    return re.sub(r"\._(modules|parameters|buffers)", "", name)


def _one_sided(here: Sequence[str], stored: Sequence[str]) -> str:
    sides = {"only here": (here, set(stored)), "only there": (stored, set(here))}
    found = {where: [name for name in ours if name not in theirs] for where, (ours, theirs) in sides.items()}
    return "; ".join(f"{_first_few(names)} {where}" for where, names in found.items() if names)


def _first_few(items: list[str], most: int = _MOST_NAMED) -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return ", ".join(items[:most] + more)


def _same_inputs(here: GraphKey, stored: GraphKey) -> bool:
    return here.inputs == stored.inputs and here.family == stored.family


def _distance(found: list[Miss]) -> tuple[bool, int, int]:
    return (
        any(miss.reason == misses.OTHER_MODEL for miss in found),
        len(found),
        sum(len(m.detail) for m in found),
    )


def _stored_keys(store: Store, kinds: list[str], prefix: str, like: GraphKey) -> Iterator[GraphKey]:
    names = ((kind, name) for kind in kinds for name in store.keys(kind, prefix))
    earlier = ((kind, name) for kind, name in names if not journal.was_missed(name[: len(like.prefix)]))
    for kind, name in islice(earlier, _MOST_READ):
        if (entry := Entry.from_bytes(store.get(kind, name) or b"")) and (
            entry.key.stage or "graph"
        ) == like.stage:
            yield entry.key
