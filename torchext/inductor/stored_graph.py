"""One graph, or one half of a lowered one, and its entry: a look-up, then a load or a compile and a save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from torchext.errors import StrictMiss
from torchext.graphs import groups
from torchext.graphs.cache import Hit, find
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import GraphKey, Place, make_key
from torchext.graphs.layouts import LayoutCalls
from torchext.graphs.misses import graph_miss, is_fault_of_gpu
from torchext.graphs.released_keys import first_edition, released_key
from torchext.graphs.structure import users_text
from torchext.inductor.role import Role
from torchext.job.journal import note_miss, warn_once
from torchext.job.misses import DAMAGED, UNSTORABLE, Miss, cure
from torchext.job.stats import count_hit

if TYPE_CHECKING:
    from torchext.serving.server import KernelServer


@dataclass
class GraphLog:
    """What became of a backend's graphs."""

    guessed_timings: Callable[[], int] = lambda: 0  # how many a virtual GPU has made up so far
    any_size: bool = False  # whether dynamic graphs are to serve a node's first input too
    entries: list[tuple[str, str]] = field(default_factory=list)  # kind and key of each one used or written
    refusals: list[str] = field(default_factory=list)  # for each graph that is not stored, why


class StoredGraph:
    """`excused` tells the reasons for a miss that `strict` lets pass."""

    def __init__(
        self,
        name: str,
        gm: Any,
        place: Place,
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        excused: Callable[[str], bool],
    ) -> None:
        self._name, self._server, self._policy, self._log = name, server, role.value, log
        self._place, self._excused = place._replace(groups=groups.names_in(gm)), excused
        self._ranks: set[str] = set()
        self._timings = log.guessed_timings()
        self._key: GraphKey | None = None
        self._released: Callable[[], GraphKey | None] = lambda: None
        self._quoted: list[str] = []
        self._is_counted = False
        self.layouts = LayoutCalls()
        # What the look-up came to. A fault of the GPU is kept, since torch would take it for a miss.
        self.found: Hit | Miss | Exception = graph_miss(
            UNSTORABLE, "torch did not get as far as looking it up"
        )

    def make_key(self, details: Any, pickler: Any, names: Sequence[str]) -> str:
        pickler.guarded = {str(each) for each in details.example_inputs if isinstance(each, torch.SymInt)}
        self._key = key = make_key(details, pickler.dumps, self._place, names)
        self._earlier = earlier = cache(lambda: first_edition(details, pickler, self._place, names))
        if key.stage == "graph":
            self._released = cache(lambda: released_key(earlier(), details, pickler, self._place.device))
        return key.digest

    def look_up(self, holds: Callable[[str], bool]) -> Any:
        """The stored result, or None."""
        assert self._key is not None
        try:
            self.found = find(
                self._server.store, self._key, self._earlier, self._released, self._place, holds
            )
        except Exception as error:
            self.found = error if is_fault_of_gpu(error) else self.found
            raise
        return self.found.result if isinstance(self.found, Hit) else None

    def load(self, load: Callable[[], Any]) -> Any:
        hit = self.found
        assert isinstance(hit, Hit)
        try:
            compiled = load()
        except Exception as error:
            detail = f"its entry does not load: {type(error).__name__}: {error}"
            self.found = error if is_fault_of_gpu(error) else graph_miss(DAMAGED, detail)
            raise
        self._log.entries.append((self._place.kind, hit.name))
        count_hit("graph", self._name)
        return compiled

    def watching_ranks(self) -> AbstractContextManager[None]:
        """Around all that happens to the graph once it has its key."""
        return groups.watching_ranks(self._place.groups, self._ranks)

    @contextmanager
    def compiling(self, gm: Any) -> Iterator[None]:
        """Around Inductor's work on `gm`. Under `strict` it raises."""
        if isinstance(self.found, Exception):
            raise self.found
        if isinstance(self.found, Miss) and not self._is_counted:
            self._count(replace(self.found, name=self._name))
        self._quoted += users_text(gm)
        any_threads = torch._inductor.config.patch({"cpp.dynamic_threads": True})
        with self.layouts.record_layouts(), any_threads if self._is_for_any_threads() else nullcontext():
            yield

    def save(self, result: Any) -> None:
        assert self._key is not None
        try:
            if self._log.guessed_timings() != self._timings:  # that would keep every node from the fastest
                raise Unstorable(
                    "its kernels are chosen by timing, so only a node can; their candidates are stored"
                )
            if self._policy.stores:
                assumptions = self.layouts.assumptions()
                entry = Entry.record(
                    self._key,
                    result,
                    assumptions,
                    self._place,
                    self._quoted,
                    self._ranks,
                    self._is_for_any_threads(),
                )
                self._server.store.cache.put(
                    self._place.kind, name := entry.store_key(assumptions), entry.to_bytes()
                )
                self._log.entries.append((self._place.kind, name))
        except Unstorable as error:
            self.refuse(str(error))
        except Exception as error:  # an entry of a kind that a later torch makes
            if not self._policy.forgives:
                raise
            warn_once(f"graphs are not stored: {type(error).__name__}: {error}")

    def refuse(self, why: str) -> None:
        self._log.refusals.append(f"the graph of {self._name} {UNSTORABLE}: {why}")
        if (
            self._key and self._policy.stores and self._policy.elsewhere
        ):  # a node could not tell this from a miss
            self._server.store.cache.put(self._place.hints, self._key.digest, why.encode())
            self._log.entries.append((self._place.hints, self._key.digest))

    def _is_for_any_threads(self) -> bool:
        cpp = torch._inductor.config.cpp
        return bool(cpp.dynamic_threads or (self._policy.elsewhere and cpp.threads < 1))

    def _count(self, miss: Miss) -> None:
        self._is_counted = True
        miss.count()
        if self._server.strict and not self._excused(miss.reason):
            raise StrictMiss(
                f"the graph of {self._name} would have to be compiled for {self._place.profiles[0].name}",
                evidence=[f"{miss.reason}: {miss.detail}"],
                hint=cure(miss, self._place.profiles[0].name, self._server.store.has_command),
            )
        if self._key:
            note_miss(self._key.prefix)
