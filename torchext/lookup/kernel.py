"""The look-up of a kernel: one `triton.compile` is answered from the store, or this GPU's slice is built."""

import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from triton import knobs

from torchext import settings
from torchext.bundle import Bundle
from torchext.compiler.checked_globals import note_globals
from torchext.compiler.codegen import Codegen, choose_codegen
from torchext.compiler.ensuring import ensure, without_stale
from torchext.compiler.recipe import Recipe
from torchext.compiler.request import GENERATED, KernelRequest, Unservable
from torchext.errors import BundleError, StrictMiss, UnsupportedError
from torchext.job import queue, stats
from torchext.job.journal import note_miss, warn_once
from torchext.job.misses import Miss, Reason
from torchext.keys.differences import Difference
from torchext.lookup import kernel_misses
from torchext.lookup.compiled_kernel import compiled_kernel, stock_compile
from torchext.lookup.equivalents import equivalent_keys
from torchext.lookup.timings import Timings
from torchext.patching import MOVED
from torchext.store import Cache, Store
from torchext.store.entry import KERNELS

if TYPE_CHECKING:
    from torchext.lookup.module import ModuleServer

_compile_as_usual = stats.count_seconds("kernel")(stock_compile)


class KernelServer:
    """`fleet` holds the targets to build after a miss. `codegen` is for misses; a hit needs none."""

    is_recorder = False
    _thread = threading.local()

    def __init__(
        self,
        store: Store,
        strict: bool = False,
        fleet: Sequence[str] = (),
        codegen: Codegen | str | None = None,
    ) -> None:
        self.store = store
        self.timings = Timings(store)
        self.strict = strict
        self.fleet = tuple(fleet)
        self._codegen = codegen
        self.tunes = not self.is_recorder and settings.flag(settings.TUNE)  # it takes no untimed graph

    @functools.cached_property
    def modules(self) -> "ModuleServer":
        from torchext.lookup.module import ModuleServer

        return ModuleServer(self.store, self.strict, self.is_recorder)

    @contextmanager
    def searching(self, reason: Reason, detail: str) -> Iterator[None]:
        """For a caller that can do without the kernels it asks for. A strict node counts no miss of those."""
        self._thread.why = Difference(reason, detail)
        try:
            yield
        finally:
            self._thread.why = None

    @property
    def last_was_stored(self) -> bool:
        """Whether this thread's latest kernel came from the store."""
        return getattr(self._thread, "was_stored", False)

    def compile(self, src: Any, target: Any, options: Mapping[str, Any] | None = None) -> Any:
        """`target` is Triton's GPUTarget or a processor's name. Errors in the kernel are Triton's own."""
        name, processor = str(getattr(src, "name", src)), getattr(target, "arch", target)
        self._thread.was_stored = False
        if hasattr(src, "fn") and not str(src.fn.__module__).startswith(GENERATED):  # whose globals are fixed
            note_globals(src)
        try:
            return self.look_up(src, processor, options)
        except Unservable as reason:
            self._miss(name, processor, Reason.LEFT_TO_TRITON, reason.message)
            return _compile_as_usual(src, processor, options)
        except MOVED as error:
            cause = f"{type(error).__name__}: {error}"
        # If the mistake is the caller's, Triton raises it too, and nothing is counted.
        kernel = None if self.strict else _compile_as_usual(src, processor, options)
        self._miss(name, processor, Reason.LEFT_TO_TRITON, cause)
        warn_once(f"this Triton cannot be served, so it compiles as usual: {cause}")
        return kernel

    def look_up(self, src: Any, target: str, options: Mapping[str, Any] | None) -> Any:
        started = time.perf_counter()
        request = KernelRequest(src, target, options)
        key, stored = self.find(request)
        self._count(request, stored)
        bundle = stored or self._build(request)
        if bundle is None or (built := bundle.select(target)) is None:
            # A refusal is served as itself: the front end is cheap, and raises what autotuners expect.
            if request.trace.error:
                raise request.trace.error
            return _compile_as_usual(src, target, options)
        kernel = compiled_kernel(request, key, built, self.store)
        self._thread.was_stored = stored is not None
        _tell_listener(kernel, stored is not None, time.perf_counter() - started)
        return kernel

    def _count(self, request: KernelRequest, stored: Bundle | None) -> None:
        name, target = request.identity.name, request.target
        if stored is None:
            why = getattr(self._thread, "why", None) or kernel_misses.explain(
                request.identity, target, self.store
            )
            self._miss(name, target, why.reason, why.detail)
            note_miss(request.identity.key)
            kernel_misses.warn_of_changing_constants(name, request.constants)
        elif target in stored.rejections and not request.trace.error:
            self._miss(name, target, Reason.LEFT_TO_TRITON, "it was refused when it was built")
        else:
            stats.count_hit("kernel", name)

    def find(self, request: KernelRequest) -> tuple[str, Bundle | None]:
        wanted, target = request.identity, request.target
        for key in chain([wanted.key], equivalent_keys(request, self.store)):
            if bundle := self._answer(key, target, wanted.options):
                return key, bundle
        return wanted.key, None

    def _answer(self, key: str, target: str, options: Mapping[str, Any]) -> Bundle | None:
        for data in self.store.find(KERNELS, key):
            with suppress(BundleError):
                if target in (bundle := without_stale(Bundle.from_bytes(data), options)).answered:
                    return bundle
        return None

    def _miss(self, name: str, target: str, reason: Reason, detail: str) -> None:
        miss = Miss("kernel", name, reason, detail)
        if not (self.strict and getattr(self._thread, "why", None)):
            miss.count()
        if self.strict:
            raise StrictMiss(
                f"{name} is not prebuilt for this GPU ({target}): {reason}",
                evidence=[detail],
                hint=miss.cure(target),
            )

    @stats.count_seconds("kernel")
    def _build(self, request: KernelRequest) -> Bundle | None:
        from torchext.compiler.frontend import recipe_of  # a Triton without what this needs still gets hits

        recipe = recipe_of(request)
        result = ensure(recipe, [request.target], self.store, self._chosen_codegen)
        if error := result.failed.get(request.target):
            warn_once(f"{recipe.name} is left to stock Triton: {error}")
            return None
        if result.built:  # of all the ranks that missed, only the one that built
            stats.count_build("kernel", recipe.name)
            self._queue(recipe, [target for target in self.fleet if target != request.target])
        return result.bundle

    def _queue(self, recipe: Recipe, targets: list[str]) -> None:
        if left_out := [target for target in targets if not recipe.covers(target)]:
            warn_once(f"{recipe.name} is not built for {', '.join(left_out)}: {recipe.limit}")
        if covered := [target for target in targets if recipe.covers(target)]:
            build = functools.partial(
                _build_in_background, covered, Cache(self.store.cache.path), self._chosen_codegen
            )
            queue.submit(f"the build of {recipe.name}", "-".join([recipe.key, *covered]), build, recipe)

    @functools.cached_property
    def _chosen_codegen(self) -> Codegen:
        try:
            return self._codegen if isinstance(self._codegen, Codegen) else choose_codegen(self._codegen)
        except UnsupportedError as error:
            warn_once(f"Triton's own LLVM builds this node's misses: {error}")
            return Codegen("auto", None)


def _build_in_background(targets: list[str], cache: Cache, codegen: Codegen, recipes: list[Recipe]) -> None:
    """Under locks of their own: a node that needs one of these now must not wait for a niced process."""
    for recipe in recipes:
        ensure(recipe, targets, Store(cache), codegen, lock_scope="background").raise_failures()


def _tell_listener(kernel: Any, hit: bool, seconds: float) -> None:
    if listener := getattr(knobs.compilation, "listener", None):
        times = knobs.CompileTimes(ir_initialization=int(seconds * 1e6), lowering_stages=[], store_results=0)
        metadata, files = kernel.metadata._asdict(), dict(kernel.metadata_group)
        listener(src=kernel.src, metadata=metadata, metadata_group=files, times=times, cache_hit=hit)
