"""A template's strict miss in a thread or a process of the autotuner would only drop it from the race."""

import functools
from typing import Any

from torchext.needs import private
from torchext.patching import Patches


def patch(patches: Patches) -> None:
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
