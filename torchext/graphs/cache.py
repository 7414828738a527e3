"""Finding a graph's entry in the store, and putting one there."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torchext.graphs import layouts
from torchext.graphs.entry import Entry
from torchext.graphs.key import ATTENTION_LIBRARY, GraphKey
from torchext.graphs.misses import explain, graph_miss, in_words, is_fault_of_gpu
from torchext.job import misses
from torchext.job.misses import Miss
from torchext.store import Store
from torchext.targets import Profile


class Place(NamedTuple):
    """Where a graph runs."""

    profiles: Sequence[Profile]
    device: int | None  # the index of its GPU, if it has just one; several stay in the key

    @property
    def kind(self) -> str:
        return f"graphs/{self.profiles[0].target}"


class Hit(NamedTuple):
    name: str  # the key in the store
    result: Any  # AOTAutograd's cache entry


def find(store: Store, key: GraphKey, place: Place, holds: Callable[[str], bool]) -> Hit | Miss:
    """The first entry that serves `place` and whose guards `holds`, or why there is none."""
    miss = None
    for form in chain([key], key.earlier_forms(place.profiles)):
        for name in store.keys(place.kind, form.prefix):
            for data in store.find(place.kind, name):
                result = _open(data, key, form, place.device, holds)
                if not isinstance(result, Miss):
                    return Hit(name, result)
                miss = miss or result
            if miss is None and store.was_damaged(place.kind, name):
                miss = graph_miss(misses.DAMAGED, f"{place.kind}/{name} fails its checksum")
    return miss or explain(key, store, place.kind)


def save(store: Store, key: GraphKey, place: Place, result: Any, calls: layouts.LayoutCalls) -> str:
    """Returns its key in the store."""
    assumptions = calls.assumptions()
    entry = Entry.record(key, result, assumptions, place.device)
    store.cache.put(place.kind, name := entry.store_key(assumptions), entry.to_bytes())
    return name


def _open(data: bytes, key: GraphKey, form: GraphKey, index: int | None, holds: Callable[[str], bool]) -> Any:
    entry = Entry.from_bytes(data)
    if entry is None or entry.key.digest != form.digest:
        return graph_miss(misses.DAMAGED, "its entry is in a format that this torchext does not read")
    for what, here, stored in entry.unmet_conditions(index):
        reason = misses.OTHER_DEVICE if what == "device" else misses.OTHER_CPU
        return graph_miss(reason, f"its code is written for {what} {stored}, not {here}")
    try:
        if entry.guards and not holds(entry.guards):
            return graph_miss(misses.OUTSIDE_GUARDS, f"the stored graph needs {in_words(entry.guards, key)}")
        result, assumptions = entry.load(index)
    except Exception as error:
        if is_fault_of_gpu(error):
            raise
        return graph_miss(misses.DAMAGED, f"its entry cannot be read: {type(error).__name__}: {error}")
    if form.options != key.options and any("attention" in each.operator for each in assumptions):
        return graph_miss(
            misses.OTHER_OPTION, f"{ATTENTION_LIBRARY} is {key.options[ATTENTION_LIBRARY]} here"
        )
    if wrong := layouts.first_wrong(assumptions):
        return graph_miss(misses.OTHER_LAYOUT, wrong)
    return result
