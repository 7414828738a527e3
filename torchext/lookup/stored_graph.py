"""The steps of a look-up, for a whole graph and for a lowered half alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from torchext.graphs import groups, inspection, storages
from torchext.graphs.dependencies import Dependencies
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.guards import Guards
from torchext.graphs.key import make_key
from torchext.graphs.layouts import LayoutCalls
from torchext.graphs.structure import users_text
from torchext.inductor import fresh
from torchext.inductor.lowered import Half
from torchext.inductor.whole import Whole
from torchext.job import journal
from torchext.job.misses import NOT_COMPARED, Miss, Reason
from torchext.job.stats import count_seconds
from torchext.keys.differences import Difference
from torchext.keys.key import Key
from torchext.keys.values import Opaque
from torchext.lookup import earlier
from torchext.lookup.checks import check_graph, damaged
from torchext.lookup.decisions import Decisions
from torchext.lookup.entries import Entries, Hit
from torchext.lookup.request import Request
from torchext.lookup.role import Role
from torchext.patching import Patches


class StoredGraph(ExitStack):
    """While it is open, it watches what the compilers ask. A half has the `whole` that it was made of."""

    miss: Difference  # once `find` or `load` has failed
    is_opaque = False  # it has no key, but its halves may have

    def __init__(
        self, request: Request, graph: Whole | Half, gm: Any, whole: "StoredGraph | None" = None
    ) -> None:
        super().__init__()
        server, role = request.server, request.role
        self._request, self._graph, self._gm, self._role = request, graph, gm, role
        is_backward = isinstance(graph, Half) and graph.is_backward
        name = f"the backward of {request.name}" if is_backward else request.name
        place = request.place._replace(groups=groups.names_in(gm))
        self.entries = Entries(name, place, server, role, request.log, request.outside.words)
        self._names = inspection.lowered_names(gm, request.input_names) if whole else request.input_names
        self._nearest: Difference | None = whole._nearest if whole else None  # why the whole missed
        self._layouts, self._dependencies, self._is_tracing = LayoutCalls(), Dependencies(), False
        self._ranks, self._quoted = set[str](), list[str]()
        # Under strict, what is compiled must have the kernels that were built.
        self.decisions = Decisions(server.timings, place, times=role is Role.NODE and not server.strict)
        self.callback(self.decisions.name_open)
        self.callback(self._dependencies.stop_trace)
        self.enter_context(groups.watching_ranks(place.groups, self._ranks))
        if whole:
            self.decisions.untimed |= whole.decisions.untimed
        else:
            self.decisions.pad(self.enter_context(Patches()))

    @property
    def key(self) -> Key | None:
        return self.entries.key

    def find(self) -> Hit | Difference:
        try:
            key = self._graph.describe(self.entries.place.device, self._make_key)
        except Exception as error:
            self.miss, self.is_opaque = self._unstorable(error), not isinstance(error, Unstorable)
            return self.miss
        check = partial(check_graph, key, self.entries.place, self._guards.hold, self._doubts)
        found = self.entries.find(key, check, self._first_keys)
        if isinstance(found, Hit) and self._can_do_better(found.entry):
            found = Difference(Reason.UNTUNED, "it was built with decisions left open")
        if not isinstance(found, Hit):
            self.miss = (found.reason is Reason.NEVER_SEEN and self._nearest) or found
        return found

    def _make_key(self, details: Any, pickler: Any) -> Key:
        gm, inputs, place = details.gm, details.example_inputs, self.entries.place
        with self._dependencies.accounting():
            key = make_key(details, pickler, place, self._names)
        self._guards = Guards(gm, inputs)
        self._doubts = partial(earlier.may_be_wrong, gm, inputs, self._guards.has_floats)
        self._first_keys: Callable[[], Sequence[Key]] = cache(
            partial(earlier.first_keys, key, details, pickler, place, self._names)
        )
        return key

    def _can_do_better(self, entry: Entry) -> bool:
        # A lowered graph has been padded by now, and earlier entries do not say.
        if self._request.server.tunes:
            return entry.untimed != {}
        return self._role.is_for_others and self.decisions.has_answer_to(entry.untimed or ())

    def load(self, hit: Hit) -> Any:
        """None if it does not load. The gate also compiles it afresh, and compares the code."""
        is_gate = self._role is Role.VERIFY
        try:
            if is_gate:
                hit.result.guards_expr = None  # or torch adopts them
            else:
                self._adopt_guards(hit)
            loaded = self._graph.load(hit.result)
        except Exception as error:
            self.miss = damaged("does not load", error)
            return None
        self.entries.count_hit(hit)
        if is_gate:
            self._compare(hit)
            self._adopt_guards(hit)  # only now, or Inductor would know more of the sizes than in the build
        self.decisions.untimed |= hit.entry.untimed or {}
        return loaded

    def _adopt_guards(self, hit: Hit) -> None:
        if hit.entry.guards:
            self._guards.adopt(hit.entry.guards)

    def _compare(self, hit: Hit) -> None:
        """Other sizes, a real GPU's answers and timings change the code by right."""
        entry, log, name = hit.entry, self._request.log, self.entries.name
        if entry.hints != self._guards.hints:
            journal.write(NOT_COMPARED, name)
            return

        def afresh(gm: Any, _: bool, compile_it: Callable[[], Any]) -> Any:
            with (
                self._settings(gm, any_threads=torch._inductor.config.cpp.threads < 1),
                fresh.without_kernels(),
            ):
                return compile_it()

        timings, stored = log.guessed_timings(), fresh.code_of(hit.result)
        try:
            _, result = self._graph.compile(afresh)
            difference = fresh.first_difference(stored, fresh.code_of(result), self.entries.words.shown)
            is_alike = self._guards.hints == [] or self._guards.expression() == entry.guards
        except Exception as error:
            difference, is_alike = f"a fresh compile raises {type(error).__name__}", True
        is_alike &= timings == log.guessed_timings() and {*self.decisions.untimed} == {*(entry.untimed or ())}
        if difference and is_alike:
            Miss("graph", name, Reason.NOT_AS_FRESH, difference).count()
        elif difference:
            journal.write(NOT_COMPARED, name)

    def prepare_to_compile(self) -> None:
        """Before AOTAutograd traces a whole graph."""
        if not self._request.server.strict:
            self._request.before_compile()
            self._layouts.add_attention(self._gm)
        if self.key:
            self._request.start_compile_processes()
            self._dependencies.start_trace(self._gm)
            self._is_tracing = True

    def went_beyond_its_key(self) -> bool:
        """Ends that trace, and tells whether it took something from elsewhere that no node could check."""
        was_tracing, self._is_tracing = self._is_tracing, False
        if not (was_tracing and self.key):
            return False
        try:
            self._dependencies.check_trace()
        except Opaque:
            is_beyond = True
        else:
            metadata = torch._guards.TracingContext.get().fw_metadata
            is_beyond = bool(
                (metadata and storages.matters(self.key, metadata)) or self._guards.beyond_a_node()
            )
        if is_beyond and self.miss.reason is not Reason.NEVER_SEEN:
            self._nearest = self.miss
        return is_beyond

    @contextmanager
    def compiling(self, gm: Any) -> Iterator[None]:
        """Around Inductor's work on `gm`. Under `strict` it raises."""
        self._request.missed = True
        self.entries.count_miss(self.miss)
        with (
            count_seconds("graph"),
            self._layouts.record_layouts(),
            self._settings(gm, self._is_for_any_threads()),
        ):
            self._quoted += users_text(gm)
            yield

    @contextmanager
    def _settings(self, gm: Any, any_threads: bool) -> Iterator[None]:
        self._request.outside.take_from(gm)
        threads = {"cpp.dynamic_threads": True} if any_threads else {}
        with self._dependencies.compiling(gm), torch._inductor.config.patch(threads), Patches() as patches:
            self.decisions.choose(patches)
            yield

    def _is_for_any_threads(self) -> bool:
        cpp = torch._inductor.config.cpp
        return bool(cpp.dynamic_threads or (self._role.is_for_others and cpp.threads < 1))

    def save(self, result: Any) -> Entry | None:
        """Stores torch's `result`, or says why that cannot be done."""
        if result and self.key:
            return self.entries.keep(partial(self._record, self.key, result))
        is_known = self.miss.reason is Reason.UNSTORABLE
        self.entries.refuse(self.miss.detail if is_known else "torch made no entry for it")
        return None

    def _record(self, key: Key, result: Any) -> tuple[str, Entry]:
        assumptions, place = self._layouts.assumptions(), self.entries.place
        result.guards_expr = self._guards.expression()
        try:
            depends = self._dependencies.recorded()
        except Opaque as error:
            raise Unstorable(f"its entry would have to describe {error}") from None
        entry = Entry.record(
            key, result, assumptions, place, self._quoted, self._ranks, self._is_for_any_threads()
        )
        self._request.outside.check(entry.body)
        hints = self._guards.hints if self._role.is_for_others else None
        entry = replace(entry, untimed=dict(self.decisions.untimed), depends=depends, hints=hints)
        return entry.store_key(assumptions), entry

    def _unstorable(self, error: Exception) -> Difference:
        why = " ".join(self._request.outside.left_out_of(error).split()) or type(error).__name__
        why = f"its key would have to describe {why}" if isinstance(error, Opaque) else why
        return Difference(Reason.UNSTORABLE, why)
