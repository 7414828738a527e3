"""One graph on its way from Dynamo to a callable: stored whole if it has a key, or else in lowered halves."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torchext import needs
from torchext.compiler.fingerprint import Opaque
from torchext.frames.recording import Recording
from torchext.graphs import inspection
from torchext.graphs.cache import Hit
from torchext.graphs.entry import Unstorable
from torchext.graphs.key import Place
from torchext.graphs.misses import graph_miss
from torchext.graphs.operators import adding_fallbacks
from torchext.graphs.outside import OutsideStrings
from torchext.graphs.sizes import Sizes
from torchext.inductor import ddp, lowered
from torchext.inductor.aot_cache import AotCache, Stages
from torchext.inductor.donation import allow_retain_graph
from torchext.inductor.fleet import profiles_of_devices
from torchext.job.misses import NEVER_SEEN, UNSTORABLE, Miss
from torchext.lookup.log import GraphLog
from torchext.lookup.role import Role
from torchext.lookup.stored_graph import StoredGraph
from torchext.needs import private
from torchext.patching import Patches

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


class _Widened(BaseException):
    """No `Exception`, which Inductor would take for its own failure."""


class Compilation:
    """`before_compile` is called once the graph may be compiled, before anything changes it.

    Where kernels may be all that was recorded (see `Outcome`), a miss compiles just what stock Inductor does.
    """

    def __init__(
        self,
        gm: Any,
        inputs: Sequence[Any],
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        before_compile: Callable[[], None],
        is_stock: bool = False,
    ) -> None:
        self._gm, self._inputs, self._before_compile = gm, inputs, before_compile
        self._strict, self._policy = server.strict, role.value
        self._name, self._names = inspection.graph_name(), inspection.input_names(gm)
        indices = inspection.gpu_indices(gm, inputs)
        self._place = Place(profiles_of_devices(indices), indices[0] if len(indices) == 1 else None)
        self._store, self._log = server.store, log
        self._outside = outside = OutsideStrings(gm)
        self._stored = partial(
            StoredGraph,
            place=self._place,
            server=server,
            role=role,
            log=log,
            is_stock=is_stock,
            outside=outside,
        )
        self._whole = self._stored(self._name, gm)
        self._stage = "look-up"  # "trace"; then "lowered", or "whole" and "saved"
        self.missed, self._tunes = False, server.tunes
        self._nearest: Miss | None = None  # why it missed whole, if it then turns out to be lowered
        self._is_in_backward = False
        self._may_compile_twice = role is Role.BUILD or server.tunes
        self._twin = partial(
            Compilation,
            inputs=inputs,
            server=server,
            role=role,
            log=log,
            before_compile=lambda: None,
            is_stock=is_stock,
        )

    def run(self, inductor: Any, name: str | None) -> Any:
        called, whole = Recording.current and Recording.current.graph, self._whole
        if called and ddp.is_piece() and self._may_compile_twice:
            # Torch can load no piece of DDP's whole while it traces. A frame needs it so, and does not trace.
            with ddp.as_whole_graph():
                (twin := self._twin(copy.deepcopy(self._gm)))._run(inductor, name)
            whole = twin._whole
        compiled = self._run(inductor, name)
        if called:
            called.add(whole.entry, self._place, self._outside.words)
        return compiled

    def _run(self, inductor: Any, name: str | None) -> Any:
        stages = Stages(self._make_key, self._no_key, self._look_up, self._load, self._compile, self._save)
        self._torch = AotCache(stages, self._place.device)
        if self._log.any_size:
            self._log.entries += self._sizes().save(self._store)
        try:
            with self._whole.watching_ranks(), ddp.keeping_its_flag(), Patches() as patches:
                patches.on_undo(self._whole.dependencies.stop_trace)
                self._whole.decisions.pad(patches)
                compiled = self._torch.run(self._gm, self._inputs, inductor.config, name)
                if self._whole.compares and isinstance(self._whole.found, Hit):
                    self._whole.compare(partial(self._again, inductor.config, name))
        except _Widened:  # the one exception with which a backend can send Dynamo back
            raise private("_dynamo.exc").TensorifyScalarRestartAnalysis from None
        except Exception as error:
            # Inductor compiles a backward when it is called, so a program that never does must run.
            if not self._is_in_backward:
                raise
            why = self._outside.left_out_of(error).strip().splitlines()[0]
            self._whole.refuse(f"its backward does not compile: {why}")
        else:
            if self._stage == "whole" and isinstance(miss := self._whole.found, Miss):
                self._whole.refuse(miss.detail if miss.reason == UNSTORABLE else "torch made no entry for it")
            return compiled
        finally:
            self._whole.name_untimed()
        with adding_fallbacks():
            return inductor(self._gm, self._inputs)

    def _again(self, config: Any, name: str | None, compiling: Callable[[Any], Any]) -> Any:
        def compile_half(compile_it: Callable[[], Any], gm: Any, _: bool) -> Any:
            with compiling(gm):
                return compile_it()

        made = list[Any]()
        stages = Stages(
            lambda *_: "afresh", lambda _: None, lambda: None, self._load, compile_half, made.append
        )
        AotCache(stages, self._place.device).run(self._gm, self._inputs, config, name)
        return made[0]

    def _sizes(self) -> Sizes:
        nodes = self._gm.graph.find_nodes(op="placeholder")
        values = [node.meta.get("example_value") for node in nodes]
        return Sizes(values, self._names, self._place, self._outside.words)

    def _try_other_sizes(self) -> None:
        has_hints = not self._policy.elsewhere and any(self._store.keys(self._place.hints))
        if has_hints and needs.ANY_SIZE.is_available() and self._sizes().widen(self._store):
            raise _Widened

    def _make_key(self, details: Any, pickler: Any) -> str:
        return self._whole.make_key(details, pickler, self._names)

    def _no_key(self, error: Exception) -> None:
        self._whole.found = self._unstorable(error)
        self._may_compile()
        if not isinstance(error, Unstorable) and needs.LOWERED_GRAPHS.is_available():
            self._stage = "lowered"
            if self._store.packs and not (self._whole.as_stock or self._tunes):
                # Padding comes before the look-up, and would make it miss.
                self._whole.decisions.times = False
        if self._policy.runs_backward:
            self._torch.restore_settings()

    def _look_up(self) -> Any:
        if (result := self._whole.look_up()) is None:
            self._try_other_sizes()
            self._may_compile()
            self._start_compile_processes()
            # A recording lacks the kernels of a backward that never ran.
            if self._strict and self._whole.as_stock:
                self._torch.restore_settings()
                raise Unstorable("torch goes on without its cache")
            self._trace()
        return result

    def _load(self, load: Callable[[], Any], result: Any) -> Any:
        try:
            compiled = self._whole.load(load)
        except Exception:
            self._may_compile()
            self._trace()
            raise
        allow_retain_graph(result)
        return compiled

    def _trace(self) -> None:
        self._stage = "trace"
        self._whole.dependencies.start_trace(self._gm)

    def _end_trace(self) -> None:
        """What AOTAutograd has used decides the form. A node that gets here decides the same."""
        if self._stage == "trace" and (error := self._whole.beyond_its_key()):
            if isinstance(miss := self._whole.found, Miss) and miss.reason != NEVER_SEEN:
                self._nearest = miss
            self._whole.found, self._stage = self._unstorable(error), "lowered"

    def _compile(self, compile_half: Callable[[], Any], gm: Any, is_backward: bool) -> Any:
        self._end_trace()
        if self._stage != "lowered":
            # Not at the look-up: AOTAutograd may still send Dynamo back to make a graph that hits.
            self._stage, self.missed = "whole", True
        with self._whole.compiling(gm) if self._stage == "whole" else lowered.serving(self._serve_half):
            self._is_in_backward = is_backward
            compiled = compile_half()
        self._is_in_backward = False
        return compiled

    def _save(self, result: Any) -> None:
        self._end_trace()
        if self._stage != "lowered":
            self._stage = "saved"
            self._whole.save(result)
        allow_retain_graph(result)

    def _serve_half(self, half: lowered.Half) -> Any:
        is_backward = half.settings.get("is_backward")
        stored = self._stored(f"the backward of {self._name}" if is_backward else self._name, half.gm)
        try:
            stored.make_key(*half.details(self._place.device), inspection.lowered_names(half.gm, self._names))
        except Exception as error:
            stored.found = self._unstorable(error)
        else:
            with suppress(Exception):  # it is counted as a miss below, or raised as the GPU's fault
                if (graph := stored.look_up()) is not None:
                    stored.load(partial(half.load, graph))
        stored.decisions.untimed |= self._whole.decisions.untimed
        if isinstance(stored.found, Hit):
            if stored.compares:
                stored.compare(half.again)
            return graph
        if not is_backward:
            self._try_other_sizes()
        if isinstance(stored.found, Miss) and stored.found.reason == NEVER_SEEN:
            stored.found = self._nearest or stored.found
        self.missed = True
        with stored.compiling(half.gm), stored.watching_ranks():
            self._start_compile_processes()
            graph = half.compile()
        stored.name_untimed()
        if isinstance(stored.found, Miss) and stored.found.reason == UNSTORABLE:
            stored.refuse(stored.found.detail)
        else:
            stored.save(graph)
        return graph

    def _may_compile(self) -> None:
        if not self._strict:
            self._before_compile()
            self._whole.layouts.add_attention(self._gm)

    def _start_compile_processes(self) -> None:
        if self._place.device is not None and not self._strict:
            self._torch.start_compile_processes()

    def _unstorable(self, error: Exception) -> Miss:
        why = " ".join(self._outside.left_out_of(error).split()) or type(error).__name__
        return graph_miss(
            UNSTORABLE, f"its key would have to describe {why}" if isinstance(error, Opaque) else why
        )
