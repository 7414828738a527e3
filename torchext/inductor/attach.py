"""Inductor's side of the Triton hook: every kernel reaches the hook, and every strict miss its caller."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torchext import needs
from torchext.inductor import aoti, tuning
from torchext.inductor.internals import is_available, private
from torchext.patching import Patches
from torchext.runtime import hook

_attached = Patches()


def attach() -> Callable[[], None]:
    """Patch Inductor for the active hook, in place of any earlier call's patches. Returns the undo."""
    global _attached
    _detach()
    features = {
        needs.COMPILE_PROCESSES: _serve_pool,
        needs.WARM_RECORDING: _reveal_cached_kernels,
        needs.WINNERS: tuning.attach,
        needs.AOTI_KERNELS: aoti.attach,
        **({needs.STRICT_TEMPLATES: _autotune_in_this_thread} if _is_strict() else {}),
    }
    with Patches() as patches:
        for feature, patch in features.items():
            if is_available(feature, _is_strict()):
                patch(patches)
        _attached = patches.keep()
    return _detach


def _detach() -> None:
    _attached.undo()


def _is_strict() -> bool:
    server = hook.active()
    return server is not None and server.strict


def _serve_pool(patches: Patches) -> None:
    """Compile processes copy the environment once, so a pool ends whenever our settings change.

    Under strict there is nothing to compile, and the pool would hang on a `StrictMiss`: it is not used.
    """
    module = private("_inductor.async_compile")
    end_pool = module.shutdown_compile_workers
    inherited = None if module._pool_set else _settings()

    def checking(original: Callable[[], bool]) -> Any:
        def use_process_pool() -> bool:
            nonlocal inherited
            if _is_strict():
                return False
            if (current := _settings()) != inherited:
                inherited = current
                end_pool()
            return original()

        return staticmethod(use_process_pool)

    patches.wrap(module.AsyncCompile, "use_process_pool", checking)
    patches.on_undo(end_pool)


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("TORCHEXT_")}


def _reveal_cached_kernels(patches: Patches) -> None:
    """A graph in Inductor's own cache brings its kernels ready-made, and they would never be recorded."""
    bundler = private("_inductor.triton_bundler").TritonBundler
    patches.wrap(bundler, "load_autotuners", lambda _: staticmethod(lambda *_, **__: []))
    # So do the kernel modules that this process has already loaded.
    private("_inductor.codecache").PyCodeCache.modules_no_attr.clear()


def _autotune_in_this_thread(patches: Patches) -> None:
    """A template that fails in a thread or a process of the autotuner only drops out of the race."""
    selector = private("_inductor.select_algorithm").AlgorithmSelectorCache
    config = private("_inductor.config")

    def without_threads(original: Any) -> Any:
        def make_precompile_fn(*args: Any, precompilation_timeout_seconds: Any = None, **kwargs: Any) -> Any:
            return original(*args, precompilation_timeout_seconds=0, **kwargs)

        return make_precompile_fn

    def without_processes(original: Any) -> Any:
        @functools.wraps(original)
        def make_benchmark_fn(*args: Any, **kwargs: Any) -> Any:
            with config.patch(autotune_in_subproc=False):
                return original(*args, **kwargs)

        return staticmethod(make_benchmark_fn)

    patches.wrap(selector, "make_precompile_fn", without_threads)
    patches.wrap(selector, "make_benchmark_fn", without_processes)
