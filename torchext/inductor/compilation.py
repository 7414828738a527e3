"""One graph on its way from Dynamo to a callable: its key, a look-up, then a load or a compile and a save."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchext.errors import StrictMiss
from torchext.graphs import cache, inspection
from torchext.graphs.entry import Unstorable
from torchext.graphs.key import GraphKey, make_key
from torchext.graphs.layouts import LayoutCalls
from torchext.graphs.misses import graph_miss, is_fault_of_gpu
from torchext.inductor.aot_cache import AotCache, Stages
from torchext.inductor.donation import allow_retain_graph
from torchext.inductor.fleet import profiles_of_devices
from torchext.inductor.role import Role
from torchext.job.journal import warn_once
from torchext.job.misses import DAMAGED, UNSTORABLE, Miss
from torchext.job.stats import count_hit

if TYPE_CHECKING:
    from torchext.serving.server import KernelServer


@dataclass
class GraphLog:
    """What became of a backend's graphs."""

    guessed_timings: Callable[[], int] = lambda: 0  # how many a virtual GPU has made up so far
    entries: list[tuple[str, str]] = field(default_factory=list)  # kind and key of each one used or written
    refusals: list[str] = field(default_factory=list)  # for each graph that is not stored, why


class Compilation:
    """`on_miss` is called before a compile changes the graph."""

    def __init__(
        self,
        gm: Any,
        inputs: Sequence[Any],
        server: "KernelServer",
        role: Role,
        log: GraphLog,
        on_miss: Callable[[], None],
    ) -> None:
        self._gm, self._inputs, self._server = gm, inputs, server
        self._policy, self._log, self._on_miss = role.value, log, on_miss
        self._name, self._timings = inspection.graph_name(), log.guessed_timings()
        indices = inspection.gpu_indices(gm, inputs)
        self._place = cache.Place(profiles_of_devices(indices), indices[0] if len(indices) == 1 else None)
        self._layouts = LayoutCalls()
        self._stage = "look-up"  # then "forward", "backward" while that compiles, and "saved"
        self._key: GraphKey
        # What the look-up came to. A fault of the GPU is kept, since torch would take it for a miss.
        self._found: cache.Hit | Miss | Exception = graph_miss(
            UNSTORABLE, "torch did not get as far as looking it up"
        )

    def run(self, inductor: Any, name: str | None) -> Any:
        stages = Stages(self._make_key, self._no_key, self._look_up, self._load, self._compile, self._save)
        self._torch = AotCache(stages, self._place.device)
        try:
            compiled = self._torch.run(self._gm, self._inputs, inductor.config, name)
        except Exception as error:
            # Inductor compiles a backward when it is called, so a program that never does must run.
            if self._stage != "backward":
                raise
            self._refuse(f"its backward does not compile: {str(error).strip().splitlines()[0]}")
        else:
            if self._stage == "forward" and isinstance(miss := self._found, Miss):
                self._refuse(miss.detail if miss.reason == UNSTORABLE else "torch made no entry for it")
            return compiled
        return inductor(self._gm, self._inputs)

    def _make_key(self, details: Any, dumps: Callable[[Any], bytes], gm: Any) -> str:
        self._key = make_key(details, dumps, self._place.profiles, inspection.input_names(gm))
        return self._key.digest

    def _no_key(self, error: Exception) -> None:
        why = " ".join(str(error).split()) or type(error).__name__
        if "fakify_first_call" in why:
            why = "DDP split it; set torch._dynamo.config.optimize_ddp to False to keep it whole"
        self._missed(graph_miss(UNSTORABLE, why), is_final=True)

    def _look_up(self, holds: Callable[[str], bool]) -> Any:
        try:
            self._found = found = cache.find(self._server.store, self._key, self._place, holds)
        except Exception as error:
            self._found = error if is_fault_of_gpu(error) else self._found
            raise
        if isinstance(found, cache.Hit):
            return found.result
        self._missed(found)
        return None

    def _load(self, load: Callable[[], Any]) -> Any:
        hit = self._found
        assert isinstance(hit, cache.Hit)
        try:
            compiled = load()
        except Exception as error:
            detail = f"its entry does not load: {type(error).__name__}: {error}"
            self._missed(graph_miss(DAMAGED, detail), is_final=True)
            self._found = error if is_fault_of_gpu(error) else self._found
            raise
        allow_retain_graph(hit.result)
        self._log.entries.append((self._place.kind, hit.name))
        count_hit("graph", self._name)
        return compiled

    def _compile(self, compile_half: Callable[[], Any], is_backward: bool) -> Any:
        if isinstance(self._found, Exception):
            raise self._found
        # Not at the look-up: AOTAutograd may still send Dynamo back to make another graph, which can hit.
        if self._stage == "look-up" and isinstance(self._found, Miss):
            self._count(self._found)
        self._stage = "backward" if is_backward else "forward"
        with self._layouts.record_layouts():
            compiled = compile_half()
        self._stage = "forward"
        return compiled

    def _save(self, result: Any) -> None:
        self._stage = "saved"
        try:
            if self._log.guessed_timings() != self._timings:  # that would keep every node from the fastest
                raise Unstorable("its kernels are chosen by timing; their candidates are stored")
            if self._policy.stores:
                name = cache.save(self._server.store, self._key, self._place, result, self._layouts)
                self._log.entries.append((self._place.kind, name))
        except Unstorable as error:
            self._refuse(str(error))
        except Exception as error:  # an entry of a kind that a later torch makes
            if not self._policy.forgives:
                raise
            warn_once(f"graphs are not stored: {type(error).__name__}: {error}")
        allow_retain_graph(result)

    def _missed(self, miss: Miss, is_final: bool = False) -> None:
        """After a final miss, torch saves nothing."""
        self._found = miss
        if not self._server.strict:
            self._on_miss()
            self._layouts.add_attention(self._gm)
            if self._place.device is not None:
                self._torch.start_compile_processes()
        if is_final and self._policy.falls_back:
            self._torch.fall_back_to_inductor()

    def _count(self, miss: Miss) -> None:
        miss.count()
        if self._server.strict:
            raise StrictMiss(
                f"the graph of {self._name} would have to be compiled for {self._place.profiles[0].name}",
                evidence=[f"{miss.reason}: {miss.detail}"],
                hint="compile this function with Inductor's own backend, whose kernels are still served"
                if miss.reason == UNSTORABLE
                else "build the pack with the same model, inputs and options, or record a run without strict",
            )

    def _refuse(self, why: str) -> None:
        self._log.refusals.append(f"the graph of {self._name} {UNSTORABLE}: {why}")
