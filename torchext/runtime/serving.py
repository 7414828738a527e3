"""Answers one `triton.compile` for an AMD target: from the store, or by building this GPU's slice."""

import functools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from triton import knobs

from torchext.bundle import Bundle
from torchext.compiler.build import answered, ensure
from torchext.compiler.codegen import Codegen, choose_codegen
from torchext.compiler.options import portable_options, resolve_options
from torchext.compiler.recipe import SAME_BUT_OPTIONS
from torchext.compiler.request import Request, Unservable
from torchext.errors import BundleError, StrictMiss, UnsupportedError
from torchext.runtime import misses, stats
from torchext.runtime.compiled_kernel import compiled_kernel
from torchext.runtime.fleet_builds import build_behind
from torchext.runtime.probing import MOVED
from torchext.runtime.triton_patches import stock_compile
from torchext.store import Store
from torchext.store.entry import KERNELS


class Server:
    """`fleet` holds the targets to build behind a miss. `codegen` is for misses; a hit needs none."""

    def __init__(
        self,
        store: Store,
        strict: bool = False,
        fleet: Sequence[str] = (),
        codegen: Codegen | str | None = None,
    ) -> None:
        self.store = store
        self.strict = strict
        self.fleet = tuple(fleet)
        self._codegen = codegen

    def compile(self, src: Any, target: Any, options: Mapping[str, Any] | None = None) -> Any:
        """`target` is Triton's GPUTarget or a processor's name. Errors in the kernel are Triton's own."""
        name, processor = str(getattr(src, "name", src)), getattr(target, "arch", target)
        try:
            return self._serve(src, processor, options)
        except Unservable as reason:
            self._miss(name, processor, misses.LEFT_TO_TRITON, reason.message)
            return stock_compile(src, processor, options)
        except MOVED as error:
            cause = f"{type(error).__name__}: {error}"
        # If the mistake is the caller's, Triton raises it too, and nothing is counted.
        kernel = None if self.strict else stock_compile(src, processor, options)
        self._miss(name, processor, misses.LEFT_TO_TRITON, cause)
        stats.warn_once(f"this Triton cannot be served, so it compiles as usual: {cause}")
        return kernel

    def _serve(self, src: Any, processor: str, options: Mapping[str, Any] | None) -> Any:
        started = time.perf_counter()
        request = Request(src, processor, options)
        key, bundle = self._look_up(request)
        if bundle and processor in bundle.rejections and not request.trace.error:
            self._miss(
                request.identity.name, processor, misses.LEFT_TO_TRITON, "it was refused when it was built"
            )
            return stock_compile(src, processor, options)
        if hit := bundle is not None:
            stats.count_hit("kernel", request.identity.name)
        else:
            self._miss(
                request.identity.name, processor, *misses.explain(request.identity, processor, self.store)
            )
            bundle = self._build(request)
        built = bundle.select(processor) if bundle else None
        if built is None:
            # A refusal is served as itself: the front end is cheap, and raises what autotuners expect.
            if request.trace.error:
                raise request.trace.error
            return stock_compile(src, processor, options)
        kernel = compiled_kernel(request, key, built, self.store)
        _tell_listener(kernel, hit, time.perf_counter() - started)
        return kernel

    def _look_up(self, request: Request) -> tuple[str, Bundle | None]:
        wanted, target = request.identity, request.target
        if bundle := self._answer(wanted.key, target):
            return wanted.key, bundle
        # A target may override an option, as gfx950 does kpack. Its slice then lies under the recorded value.
        for other in misses.neighbours(wanted, SAME_BUT_OPTIONS, self.store):
            with suppress(Exception):  # options that this target refuses are not the ones it asked for
                resolved = resolve_options(other.options, target, request.libraries)
                same = portable_options(resolved, target) == wanted.options
                same_libraries = other.options.get("extern_libs") == wanted.options.get("extern_libs")
                if same and same_libraries and (bundle := self._answer(other.key, target)):
                    return other.key, bundle
        return wanted.key, None

    def _answer(self, key: str, target: str) -> Bundle | None:
        for data in self.store.find(KERNELS, key):
            with suppress(BundleError):
                if target in answered(bundle := Bundle.from_bytes(data)):
                    return bundle
        return None

    def _miss(self, name: str, target: str, reason: str, detail: str) -> None:
        stats.count_miss("kernel", name, reason, detail)
        if self.strict:
            raise StrictMiss(
                f"{name} is not prebuilt for this GPU ({target}): {reason}",
                evidence=[detail],
                hint=misses.HINTS[reason].format(target=target),
            )

    def _build(self, request: Request) -> Bundle | None:
        from torchext.compiler.frontend import recipe_of  # a Triton without what this needs still gets hits

        recipe = recipe_of(request)
        result = ensure(recipe, [request.target], self.store, self._chosen_codegen)
        if error := result.failed.get(request.target):
            stats.warn_once(f"{recipe.name} is left to stock Triton: {error}")
            return None
        if result.built:  # of all the ranks that missed, only the one that built
            stats.count_build("kernel", recipe.name)
            others = [target for target in self.fleet if target != request.target]
            build_behind(recipe, others, self.store, self._chosen_codegen)
        return result.bundle

    @functools.cached_property
    def _chosen_codegen(self) -> Codegen:
        try:
            return self._codegen if isinstance(self._codegen, Codegen) else choose_codegen(self._codegen)
        except UnsupportedError as error:
            stats.warn_once(f"Triton's own LLVM builds this node's misses: {error}")
            return Codegen("auto", None)


def _tell_listener(kernel: Any, hit: bool, seconds: float) -> None:
    if listener := getattr(knobs.compilation, "listener", None):
        times = knobs.CompileTimes(ir_initialization=int(seconds * 1e6), lowering_stages=[], store_results=0)
        metadata, files = kernel.metadata._asdict(), kernel.metadata_group
        listener(src=kernel.src, metadata=metadata, metadata_group=files, times=times, cache_hit=hit)
