"""The look-up of a graph: whole, which skips AOTAutograd, or else as the lowered halves that this makes."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torchext import needs
from torchext.frames.recording import Recording
from torchext.graphs.operators import adding_fallbacks
from torchext.inductor import ddp, lowered
from torchext.inductor.donation import allow_retain_graph
from torchext.inductor.lowered import Half
from torchext.inductor.whole import Whole, hand_over
from torchext.job.misses import Reason
from torchext.lookup.entries import Hit
from torchext.lookup.request import Request
from torchext.lookup.role import Role
from torchext.lookup.stored_graph import StoredGraph


def compiled(request: Request, config: Mapping[str, Any], name: str | None) -> Any:
    """What Dynamo's backend returns. `config` and `name` are Inductor's."""
    called, recorded = Recording.current and Recording.current.graph, request
    with ddp.keeping_its_flag():
        if called and ddp.is_piece() and (request.role is Role.BUILD or request.server.tunes):
            # Torch can load no piece of DDP's whole while it traces. A frame needs it so, and does not trace.
            recorded = replace(
                request, gm=copy.deepcopy(request.gm), before_compile=lambda: None, original=request
            )
            with ddp.as_whole_graph():
                hand_over(recorded.gm, request.inputs, config, name, partial(look_up_graph, recorded))
        function = hand_over(request.gm, request.inputs, config, name, partial(look_up_graph, request))
    if called:
        called.add(recorded.entry, request.place, request.outside.words)
    return function


def look_up_graph(request: Request, graph: Whole) -> Any:
    request.leave_hint_of_sizes()
    with StoredGraph(request, graph, request.gm) as stored:
        found = stored.find()  # makes the key, and checks each entry under it
        if isinstance(found, Hit) and (function := stored.load(found)):
            request.entry = found.entry
            return function

        if stored.key:
            request.try_other_sizes()
        stored.prepare_to_compile()
        halves = _Halves(request, stored)
        if not stored.key and request.role is not Role.FORECAST:
            function, result = graph.compile_as_usual(halves.compile), None
        else:
            try:
                function, result = graph.compile(halves.compile)
            except Exception as error:
                return halves.without_its_backward(graph, error)

        if not halves.are_lowered:
            request.entry = stored.save(result)
        if result:
            allow_retain_graph(result)
        return function


def look_up_half(request: Request, whole: StoredGraph, half: Half) -> Any:
    with StoredGraph(request, half, half.gm, whole) as stored:
        found = stored.find()
        if isinstance(found, Hit) and (result := stored.load(found)):
            return result

        if not half.is_backward:
            request.try_other_sizes()
        with stored.compiling(half.gm):  # counts the miss, or under `strict` raises
            request.start_compile_processes()
            result = half.compile_it()
        stored.save(result if stored.miss.reason is not Reason.UNSTORABLE else None)
        return result


class _Halves:
    """Takes the forward and the backward of a graph that missed, as AOTAutograd hands them to Inductor."""

    def __init__(self, request: Request, whole: StoredGraph) -> None:
        self._request, self._whole, self._is_in_backward = request, whole, False
        self.are_lowered = whole.is_opaque and needs.LOWERED_GRAPHS.is_available()
        if self.are_lowered and request.server.store.packs and not request.server.tunes:
            whole.decisions.times = False  # padding comes before their look-up, and would make it miss

    def compile(self, gm: Any, is_backward: bool, compile_it: Callable[[], Any]) -> Any:
        # What AOTAutograd has used decides the form. A node that gets here decides the same.
        self.are_lowered |= self._whole.went_beyond_its_key()
        serve: Callable[[Half], Any] = partial(look_up_half, self._request, self._whole)
        # The miss counts only now, since AOTAutograd may send Dynamo back to make a graph that hits.
        with lowered.serving(serve) if self.are_lowered else self._whole.compiling(gm):
            self._is_in_backward = is_backward
            result = compile_it()
        self._is_in_backward = False
        return result

    def without_its_backward(self, graph: Whole, error: Exception) -> Any:
        """Inductor compiles a backward when it is called, so a program that never does must run."""
        if not self._is_in_backward:
            raise error
        why = self._request.outside.left_out_of(error).strip().splitlines()[0]
        self._whole.entries.refuse(f"its backward does not compile: {why}")
        with adding_fallbacks():
            return graph.compile_as_usual(lambda _gm, _is_backward, compile_it: compile_it())
