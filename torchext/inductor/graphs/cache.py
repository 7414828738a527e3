"""Finding a graph's entry in the store, and putting one there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch

from torchext.inductor.fleet import device_profile
from torchext.inductor.graphs import layouts
from torchext.inductor.graphs.entry import Entry
from torchext.inductor.graphs.key import ATTENTION_LIBRARY, GraphKey
from torchext.inductor.graphs.misses import Miss, explain, in_words, is_fault_of_gpu
from torchext.store import Store
from torchext.targets import Profile


class Found(NamedTuple):
    name: str  # the key in the store
    result: Any  # AOTAutograd's cache entry


@dataclass
class GraphCache:
    store: Store
    profile: Profile | None = None  # a virtual GPU's; on a node, each graph's device is asked
    strict: bool = False
    keep: Callable[[], bool] = lambda: True  # asked just before a graph is stored
    recorded: list[tuple[str, str]] = field(default_factory=list)  # (kind, key) of each entry used or written
    refused: list[str] = field(default_factory=list)  # for each graph that cannot be stored, why

    def profiles(self, indices: Sequence[int]) -> list[Profile]:
        """The profiles of the GPUs that a graph uses. One that uses none is filed under the current GPU."""
        if self.profile is not None:
            return [self.profile]
        profiles = [device_profile(index) for index in indices or [torch.cuda.current_device()]]
        return profiles if len(set(profiles)) > 1 else profiles[:1]

    def find(
        self,
        kind: str,
        key: GraphKey,
        profiles: Sequence[Profile],
        index: int | None,
        holds: Callable[[str], bool],
    ) -> Found | Miss:
        """The first entry that serves device `index` and whose guards `holds`, or why there is none."""
        miss = None
        for form in chain([key], key.earlier_forms(profiles)):
            for name in self.store.keys(kind, form.prefix):
                for data in self.store.find(kind, name):
                    outcome = _try(data, key, form, index, holds)
                    if not isinstance(outcome, Miss):
                        return Found(name, outcome)
                    miss = miss or outcome
                if miss is None and self.store.was_damaged(kind, name):
                    miss = Miss("damaged", f"{kind}/{name} fails its checksum")
        return miss or explain(key, self.store, kind)

    def record(
        self, kind: str, key: GraphKey, result: Any, questions: layouts.Questions, index: int | None
    ) -> None:
        if not self.keep():
            return
        assumptions = questions.answer()
        entry = Entry.record(key, result, assumptions, index)
        name = entry.store_key(assumptions)
        self.store.cache.put(kind, name, entry.to_bytes())
        self.recorded.append((kind, name))


def _try(data: bytes, key: GraphKey, form: GraphKey, index: int | None, holds: Callable[[str], bool]) -> Any:
    entry = Entry.from_bytes(data)
    if entry is None or entry.key.digest != form.digest:
        return Miss("damaged", "its entry is in a format that this torchext does not read")
    for what, here, stored in entry.unmet_conditions(index):
        reason = "other device" if what == "device" else "other CPU"
        return Miss(reason, f"its code is written for {what} {stored}, not {here}")
    try:
        if entry.guards and not holds(entry.guards):
            return Miss("outside its guards", f"the stored graph needs {in_words(entry.guards, key)}")
        result, assumptions = entry.load(index)
    except Exception as error:
        if is_fault_of_gpu(error):
            raise
        return Miss("damaged", f"its entry cannot be read: {type(error).__name__}: {error}")
    if form.options != key.options and any("attention" in each.operator for each in assumptions):
        return Miss("other option", f"{ATTENTION_LIBRARY} is {key.options[ATTENTION_LIBRARY]} here")
    if wrong := layouts.first_wrong(assumptions):
        return Miss("other layout", wrong)
    return result
