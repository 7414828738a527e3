"""One graph, or one half of a lowered one, and its entry: a look-up, then a load or a compile and a save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from torchext.compiler.fingerprint import Opaque
from torchext.graphs import groups, storages
from torchext.graphs.cache import Hit, find
from torchext.graphs.dependencies import Dependencies
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.guards import Guards
from torchext.graphs.key import Place, make_key
from torchext.graphs.layouts import LayoutCalls
from torchext.graphs.misses import graph_miss, is_fault_of_gpu
from torchext.graphs.outside import OutsideStrings
from torchext.graphs.structure import users_text
from torchext.inductor import fresh
from torchext.inductor.decisions import Decisions
from torchext.job import journal
from torchext.job.misses import DAMAGED, NOT_AS_FRESH, NOT_COMPARED, UNSTORABLE, UNTUNED, Miss
from torchext.job.stats import count_seconds
from torchext.keys.key import GraphKey
from torchext.lookup.earlier import first_edition, may_be_wrong, released_key
from torchext.lookup.log import GraphLog
from torchext.lookup.outcome import Outcome
from torchext.lookup.role import Role
from torchext.patching import Patches

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


class StoredGraph(Outcome):
    def __init__(
        self,
        name: str,
        gm: Any,
        place: Place,
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        is_stock: bool,
        outside: OutsideStrings,
    ) -> None:
        place = place._replace(groups=groups.names_in(gm))
        super().__init__(name, place, server, role, log, is_stock, outside.words)
        self._outside, self.compares = outside, role is Role.VERIFY
        self._ranks: set[str] = set()
        self._released: Callable[[], GraphKey | None] = lambda: None
        self._quoted: list[str] = []
        self.layouts, self.dependencies = LayoutCalls(), Dependencies()
        # Under strict, what is compiled must have the kernels that were built.
        times = role is Role.NODE and (self.as_stock or not server.strict)
        self.decisions = Decisions(server, place, times)
        # What the look-up came to. A fault of the GPU is kept, since torch would take it for a miss.
        self.found: Hit | Miss | Exception = graph_miss(
            UNSTORABLE, "torch did not get as far as looking it up"
        )

    def make_key(self, details: Any, pickler: Any, names: Sequence[str]) -> str:
        gm, inputs = details.gm, details.example_inputs
        pickler.guarded = {str(each) for each in inputs if isinstance(each, torch.SymInt)}
        with self.dependencies.accounting():
            self._key = key = make_key(details, pickler.dumps, self._place, names)
        self.guards = Guards(gm, inputs)
        self._doubts = partial(may_be_wrong, gm, inputs, self.guards.has_floats)
        self._earlier = earlier = cache(lambda: first_edition(details, pickler, self._place, names))
        if key.stage == "graph":
            self._released = cache(lambda: released_key(earlier(), details, pickler, self._place.device))
        return key.digest

    def look_up(self) -> Any:
        """The stored result, or None."""
        assert self._key is not None
        try:
            self.found = find(
                self._server.store,
                self._key,
                self._earlier,
                self._released,
                self._place,
                self.guards.hold,
                self._doubts,
            )
        except Exception as error:
            self.found = error if is_fault_of_gpu(error) else self.found
            raise
        if isinstance(self.found, Hit) and self.found.entry and self._can_do_better(self.found.entry):
            self.found = graph_miss(UNTUNED, "it was built with decisions left open")
        return self.found.result if isinstance(self.found, Hit) else None

    def _can_do_better(self, entry: Entry) -> bool:
        if self._server.tunes:  # a lowered graph has been padded by now, and earlier entries do not say
            return entry.untimed != {}
        known = (self._server.store.get(self.decisions.kind, key) for key in entry.untimed or ())
        return self._policy.elsewhere and any(known)

    def beyond_its_key(self) -> Exception | None:
        """Once AOTAutograd has traced it: what that took from elsewhere, and no node could check."""
        assert self._key is not None
        try:
            self.dependencies.check_trace()
        except Opaque as error:
            return error
        metadata = torch._guards.TracingContext.get().fw_metadata
        if metadata and storages.matters(self._key, metadata):
            return Opaque("the storage that its inputs share")
        return Opaque(what) if (what := self.guards.beyond_a_node()) else None

    def name_untimed(self) -> None:
        stored = self.entry.untimed if self.entry else None
        for what in {**self.decisions.untimed, **(stored or {})}.values():
            self._server.leave_untimed(what)

    def load(self, load: Callable[[], Any]) -> Any:
        hit = self.found
        assert isinstance(hit, Hit)
        try:
            if self.compares:
                hit.result.guards_expr = None  # or torch adopts them
            else:
                self._adopt_guards(hit)
            compiled = load()
        except Exception as error:
            detail = f"its entry does not load: {type(error).__name__}: {error}"
            self.found = error if is_fault_of_gpu(error) else graph_miss(DAMAGED, detail)
            raise
        self.count_hit(hit.name)
        self.entry = hit.entry
        return compiled

    def _adopt_guards(self, hit: Hit) -> None:
        if hit.entry and hit.entry.guards:
            self.guards.adopt(hit.entry.guards)

    def watching_ranks(self) -> AbstractContextManager[None]:
        """Around all that happens to the graph once it has its key."""
        return groups.watching_ranks(self._place.groups, self._ranks)

    @contextmanager
    def compiling(self, gm: Any) -> Iterator[None]:
        """Around Inductor's work on `gm`. Under `strict` it raises."""
        if isinstance(self.found, Exception):
            raise self.found
        if isinstance(self.found, Miss):
            self.count_miss(self.found)
        with (
            count_seconds("graph"),
            self.layouts.record_layouts(),
            self._settings(gm, self._is_for_any_threads()),
        ):
            self._quoted += users_text(gm)
            yield

    @contextmanager
    def _settings(self, gm: Any, any_threads: bool) -> Iterator[None]:
        self._outside.take_from(gm)
        threads = {"cpp.dynamic_threads": True} if any_threads else {}
        with self.dependencies.compiling(gm), torch._inductor.config.patch(threads), Patches() as patches:
            self.decisions.choose(patches)
            yield

    def save(self, result: Any) -> None:
        def record() -> tuple[str, Entry]:
            assert self._key is not None
            assumptions, any_threads = self.layouts.assumptions(), self._is_for_any_threads()
            result.guards_expr = self.guards.expression()
            try:
                depends = self.dependencies.recorded()
            except Opaque as error:
                raise Unstorable(f"its entry would have to describe {error}") from None
            entry = Entry.record(
                self._key, result, assumptions, self._place, self._quoted, self._ranks, any_threads
            )
            self._outside.check(entry.body)
            hints = self.guards.hints if self._policy.elsewhere else None
            entry = replace(entry, untimed=self.decisions.untimed, depends=depends, hints=hints)
            return entry.store_key(assumptions), entry

        self.keep(record)

    def compare(self, compile_again: Callable[[Callable[[Any], AbstractContextManager[None]]], Any]) -> None:
        """After a hit at the gate. `compile_again` takes the context for Inductor's work on a graph."""
        assert isinstance(self.found, Hit)
        self._compare(self.found, compile_again)
        self._adopt_guards(self.found)  # only now, or Inductor would know more of the sizes than in the build

    def _compare(self, hit: Hit, compile_again: Callable[..., Any]) -> None:
        assert hit.entry
        timings = self._log.guessed_timings()
        # Other sizes, a real GPU's answers and timings change the code by right.
        if hit.entry.hints != self.guards.hints:
            journal.write(NOT_COMPARED, self._name)
            return

        @contextmanager
        def compiling(gm: Any) -> Iterator[None]:
            with (
                self._settings(gm, any_threads=torch._inductor.config.cpp.threads < 1),
                fresh.without_kernels(),
            ):
                yield

        stored = fresh.code_of(hit.result)
        try:
            difference = fresh.first_difference(
                stored, fresh.code_of(compile_again(compiling)), self._words.shown
            )
            is_alike = self.guards.hints == [] or self.guards.expression() == hit.entry.guards
        except Exception as error:
            difference, is_alike = f"a fresh compile raises {type(error).__name__}", True
        is_alike &= timings == self._log.guessed_timings() and {*self.decisions.untimed} == {
            *(hit.entry.untimed or ())
        }
        if difference and is_alike:
            Miss("graph", self._name, NOT_AS_FRESH, difference).count()
        elif difference:
            journal.write(NOT_COMPARED, self._name)

    def _is_for_any_threads(self) -> bool:
        cpp = torch._inductor.config.cpp
        return bool(cpp.dynamic_threads or (self._policy.elsewhere and cpp.threads < 1))
