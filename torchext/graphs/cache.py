"""Finding a graph's entry in the store."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torchext.graphs import layouts, replacements, storages
from torchext.graphs.dependencies import first_changed
from torchext.graphs.entry import Entry
from torchext.graphs.inspection import graph_name
from torchext.graphs.key import Place
from torchext.graphs.misses import explain, graph_miss, is_fault_of_gpu
from torchext.graphs.overlooked import ATTENTION_LIBRARY
from torchext.job import misses
from torchext.job.misses import Miss
from torchext.keys.differences import in_words
from torchext.keys.key import GraphKey, hash_of
from torchext.lookup import earlier as released_keys
from torchext.store import Store

_UNREADABLE = "its entry is in a format that this torchext does not read"


class Hit(NamedTuple):
    name: str  # the key in the store
    result: Any
    entry: Entry | None = None


def find(
    store: Store,
    key: GraphKey,
    earlier: Callable[[], GraphKey],
    released: Callable[[], GraphKey | None],
    place: Place,
    holds: Callable[[str], bool],
    doubts: Callable[[Any], bool],
) -> Hit | Miss:
    """The first entry that serves `place` and whose guards `holds`, or why there is none.

    `earlier` and `released` give the keys that earlier packs have for this graph, the first ones last. Their
    entries do not list what they depend on, so one is left if `doubts` says that its result may be wrong.
    """

    def forms() -> Iterator[GraphKey]:
        yield key
        if any(store.keys(place.kind, key.family)):
            yield earlier()
            if first := released():
                yield from released_keys.spellings(first, place.profiles)

    found = search(store, key, forms(), place, partial(_open, key, place, holds, doubts))
    return found or explain(key, earlier, released, store, place.kind)


def find_again(store: Store, key: GraphKey, guards: str | None, place: Place) -> Hit | Miss | None:
    """A graph whose key is known from a frame. That has `guards` among its own, and can check no others."""
    return search(store, key, [key], place, partial(_open, key, place, lambda others: others == guards, bool))


def search(
    store: Store,
    key: GraphKey,
    forms: Iterable[GraphKey],
    place: Place,
    open_entry: Callable[[str, Entry], Hit | Miss],
) -> Hit | Miss | None:
    """None if the store has nothing under any of these forms of `key`."""
    miss = None
    for form in forms:
        for name in store.keys(place.kind, form.prefix):
            for data in store.find(place.kind, name):
                if (entry := Entry.from_bytes(data)) and entry.key.digest == form.digest:
                    if place.is_for_a_pack and entry.depends is None:
                        continue
                    result = open_entry(name, entry)
                else:
                    result = graph_miss(misses.DAMAGED, _UNREADABLE)
                if not isinstance(result, Miss):
                    return result
                miss = miss or result
            if miss is None and store.was_damaged(place.kind, name):
                miss = graph_miss(misses.DAMAGED, f"{place.kind}/{name} fails its checksum")
    if miss is None and (why := store.get(place.hints, why_key(key))):
        return Miss("graph", graph_name(), misses.UNSTORABLE, why.decode(errors="replace"))
    if miss is None and store.get(place.hints, key.digest):  # an earlier reason, which may quote anything
        return graph_miss(
            misses.UNSTORABLE, "an earlier torchext could not store it; build it again to see why"
        )
    return miss


def why_key(key: GraphKey) -> str:
    """Of the hint that says why it is not stored."""
    return hash_of(["why", key.digest])


def _open(
    key: GraphKey,
    place: Place,
    holds: Callable[[str], bool],
    doubts: Callable[[Any], bool],
    name: str,
    entry: Entry,
) -> Hit | Miss:
    if not entry.key.stage and released_keys.is_unsafe(entry.body):
        return graph_miss(misses.NEVER_SEEN, released_keys.TOO_OLD)
    for what, here, stored in entry.unmet_conditions(place):
        reason = misses.OTHER_RANK if "rank" in what or "group" in what else misses.OTHER_CPU
        reason = misses.OTHER_DEVICE if what == "device" else reason
        return graph_miss(reason, f"its code is written for {what} {stored}, not {here}")
    try:
        if entry.guards and not holds(entry.guards):
            return graph_miss(misses.OUTSIDE_GUARDS, f"the stored graph needs {in_words(entry.guards, key)}")
        result, assumptions = entry.load(place)
    except Exception as error:
        if is_fault_of_gpu(error):
            raise
        return graph_miss(misses.DAMAGED, f"its entry cannot be read: {type(error).__name__}: {error}")
    if entry.depends is None and doubts(result):
        return graph_miss(misses.NEVER_SEEN, released_keys.TOO_OLD)
    if key.stage == "graph" and storages.matters(key, result.runtime_metadata):
        return graph_miss(misses.OTHER_INPUT, "inputs that it changes or returns share a storage here")
    if ATTENTION_LIBRARY in key.options.keys() - entry.key.options.keys() and any(
        "attention" in each.operator for each in assumptions
    ):
        return graph_miss(
            misses.OTHER_OPTION, f"{ATTENTION_LIBRARY} is {key.options[ATTENTION_LIBRARY]} here"
        )
    if wrong := layouts.first_wrong(assumptions):
        return graph_miss(misses.OTHER_LAYOUT, wrong)
    compilers = replacements.INDUCTOR + (replacements.TRACERS if key.stage == "graph" else ())
    if entry.depends is not None and (
        change := first_changed(entry.depends, replacements.in_the_compilers(compilers))
    ):
        return graph_miss(misses.OTHER_MODEL, change)
    return Hit(name, result, entry)
