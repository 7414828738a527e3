"""Patch group, for builds: each kernel that a node would compile goes to the caller as a recipe.

The caller's pool builds them while Inductor goes on. The worker builds a kernel itself only where
the program launches it through Triton, which needs the machine code.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import triton

from torchext import needs
from torchext._imports import when_imported
from torchext.compiler.codegen import Codegen
from torchext.compiler.frontend import recipe_of
from torchext.compiler.recipe import KernelConfigs, Recipe
from torchext.compiler.request import KernelRequest
from torchext.hooks import searches, triton_hook, tuning
from torchext.job.stats import stats
from torchext.lookup.kernel import KernelServer
from torchext.lookup.timings import Question, Timings
from torchext.needs import private
from torchext.patching import Patches, probing
from torchext.processes import send
from torchext.rehearsal import messages
from torchext.store import Store
from torchext.store.entry import RECIPES

_HEURISTICS = "_inductor.runtime.triton_heuristics"
_MOST_REGISTERS = 512  # that a wave of any target can have


def record(patches: Patches, store: Store, codegen: Codegen) -> None:
    def on_inductor() -> None:
        needs.VIRTUAL_GPU.check()
        patches.wrap(private(_HEURISTICS).CachingAutotuner, "precompile", recorder.deferring)
        if needs.WINNERS.is_available():
            tuning.patch(patches)

    recorder = _Recorder(store, codegen=codegen)
    recorder.timings = _Guesses(store)
    triton_hook.serve(patches, recorder)
    patches.on_undo(when_imported(f"torch.{_HEURISTICS}", on_inductor))


class _Guesses(Timings):
    def get(self, question: Question) -> Any:
        if (result := super().get(question)) is not None:
            send(messages.Decision(question.kind, question.key))
        return result

    def put(self, question: Question, result: object) -> None:
        """A virtual GPU's times are guesses."""

    def leave_open(self, what: str) -> None:
        send(messages.Untimed(what))


class _Recorder(KernelServer):
    is_recorder = True
    _deferred = threading.local()  # Inductor precompiles templates in a thread

    def compile(self, src: Any, target: Any, options: Any = None) -> Any:
        with probing():
            recipe = self._record(src, target.arch, options)
        if (recipes := getattr(self._deferred, "recipes", None)) is not None:
            recipes.append(recipe)
            return SimpleNamespace(hash=recipe.key)
        builds = stats().builds
        try:
            return super().compile(src, target, options)
        finally:
            send(KernelConfigs((recipe,), required=False, built=stats().builds != builds))

    def _record(self, src: Any, target: str, options: Any) -> Recipe:
        """An earlier build, or another profile's worker, may have run the front end already."""
        request = KernelRequest(src, target, options)
        cache = self.store.cache
        stored = cache.get(RECIPES, request.identity.key)
        if stored is not None and (recipe := Recipe.from_bytes(stored)).covers(target):
            return recipe
        recipe = recipe_of(request)
        if stored is None:
            cache.put(RECIPES, recipe.key, recipe.to_bytes())
        return recipe

    def deferring(self, original: Callable[..., None]) -> Callable[..., None]:
        def precompile(kernel: Any, *args: Any, **kwargs: Any) -> None:
            if kernel.launchers:
                return
            if kernel.configs is None:
                original(kernel, *args, **kwargs)
                return
            # A graph's kernels have such a key. A template that is only being timed may drop out.
            required = kwargs.get("static_triton_bundle_key") is not None
            recipes = self._recipes(kernel, kernel.configs)
            fallback = self._recipes(kernel, _without_pipelining(kernel))
            send(KernelConfigs(recipes, fallback, required))
            if halved := self._recipes(kernel, _with_halved_blocks(kernel)):
                send(KernelConfigs(halved, required=False))
            if searches.would_descend(kernel) and not tuning.has_winner(kernel):
                for config in searches.nearby_configs(kernel):
                    with self.recording_only():
                        kernel._precompile_config(config)
            if required and len(recipes) + len(halved) > 1:
                self.timings.leave_open(f"the configs of {recipes[0].name}")
            kernel.launchers = [SimpleNamespace(n_regs=0, n_spills=0)]

        return precompile

    def _recipes(self, kernel: Any, configs: list[Any]) -> tuple[Recipe, ...]:
        with self._collecting() as recipes:
            for config in configs:
                kernel._precompile_config(config)
        return tuple(recipes)

    @contextmanager
    def recording_only(self) -> Iterator[None]:
        """For kernels that are not launched here, and that Triton may refuse."""
        with self._collecting() as recipes, suppress(triton.TritonError):
            yield
        if recipes:
            send(KernelConfigs(tuple(recipes), required=False))

    @contextmanager
    def _collecting(self) -> Iterator[list[Recipe]]:
        self._deferred.recipes = []
        try:
            yield self._deferred.recipes
        finally:
            self._deferred.recipes = None


def _configs_asked_for(kernel: Any, step: Callable[[Any], object]) -> list[Any]:
    """What `step` would compile next, if each config of `kernel` took more registers than the GPU has."""
    asked = []

    def result(config: Any) -> Any:
        binary = SimpleNamespace(n_regs=_MOST_REGISTERS)
        return SimpleNamespace(config=config, kernel=binary, make_launcher=dict)

    def compile_config(config: Any) -> Any:
        asked.append(config)
        return result(config)

    trial = copy.copy(kernel)
    trial.compile_results = [*map(result, kernel.configs)]
    trial.device_props = kernel.device_props._replace(regs_per_multiprocessor=1)
    trial._precompile_config, trial._make_launchers = compile_config, lambda: None
    step(trial)
    return asked


def _with_halved_blocks(kernel: Any) -> list[Any]:
    """The configs that Inductor adds where a reduction's registers would leave compute units idle.

    How many a node asks for depends on the registers that its ROCm reports, and on how many of its graphs
    share the kernel, since each halves the blocks again. So all are built.
    """
    return _configs_asked_for(kernel, private(_HEURISTICS).CachingAutotuner._dynamic_scale_rblock)


def _without_pipelining(kernel: Any) -> list[Any]:
    """The config that Inductor falls back on when none of the others fits the LDS, in releases that do."""
    last = kernel.configs[-1]
    is_pipelined = last.num_stages > 1 or last.kwargs.get("NUM_STAGES", 1) > 1
    may_retry = kernel.inductor_meta.get("dynamic_disable_pipelining", True)
    if not (is_pipelined and may_retry and hasattr(kernel, "compile_by_disabling_pipelining")):
        return []
    return _configs_asked_for(kernel, lambda trial: trial.compile_by_disabling_pipelining(last))
