"""Why no stored graph matched, in words that a person can act on."""

import traceback
from collections.abc import Callable, Iterator
from itertools import islice

import torch

from torchext.graphs.entry import Entry
from torchext.graphs.inspection import graph_name, traced_words
from torchext.job import journal, misses
from torchext.job.misses import Miss
from torchext.keys.differences import differences
from torchext.keys.key import GraphKey
from torchext.lookup.earlier import TOO_OLD
from torchext.store import Store

_MOST_READ = 48  # entries, of each of the two searches
# What these raise comes from the driver or from loading a kernel, and a compile would meet it too.
_NEAR_THE_GPU = ("triton.", "torch.cuda", "torch._inductor.runtime.triton_")


def graph_miss(reason: str, detail: str) -> Miss:
    return Miss("graph", graph_name(), reason, traced_words().shown(detail))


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

    words = traced_words()
    pairs = ((in_form_of(other).withheld(words), other.withheld(words)) for other in near)
    found = min((list(differences(*pair, store.has_command)) for pair in pairs), key=_distance)
    if not found:
        return graph_miss(misses.NEVER_SEEN, "another process has only just stored it")
    return graph_miss(found[0].reason, "; ".join(miss.detail for miss in found))


def is_fault_of_gpu(error: Exception) -> bool:
    """Whether a graph failed to load through no fault of its entry: HIP is broken, or the GPU is full."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    from_runtime = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return from_runtime or any(module.startswith(_NEAR_THE_GPU) for module in modules)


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
