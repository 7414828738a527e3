"""The places where Triton is patched. It has no official hook that can skip a compile."""

import functools
import importlib.machinery
import importlib.util
import inspect
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from triton.runtime import driver

from torchext import needs
from torchext.compiler import driver_helper
from torchext.errors import BuildError
from torchext.files import open_memory_file
from torchext.job.journal import warn_once
from torchext.lookup.compiled_kernel import compile_function
from torchext.patching import MOVED, Patches

Active = Callable[[], Any]  # gives the server that is in force, if any


def redirect_compile(patches: Patches, active: Active) -> None:
    """Sends AMD compiles to the server, and the others on to Triton.

    The function's code is replaced, not its name: programs import it by name, and each JITFunction keeps it.
    """
    function, stock = compile_function()

    def route(src: Any, target: Any = None, options: Any = None, *more: Any, **named: Any) -> Any:
        chosen = driver.active.get_current_target() if target is None else target
        if getattr(chosen, "backend", None) == "hip" and (server := active()):
            return server.compile(src, chosen, options)
        return stock(src, target, options, *more, **named)

    patches.set(function, "__kwdefaults__", {"_route": route})
    patches.set(function, "__dict__", {**vars(function), "__signature__": inspect.signature(stock)})
    patches.set(function, "__code__", _forward.__code__)


def _forward(*arguments: Any, _route: Callable[..., Any], **named: Any) -> Any:
    return _route(*arguments, **named)


def serve_driver_helper(patches: Patches, active: Active) -> None:
    """Loads Triton's C helper from the store, and from memory: a temporary directory may be noexec."""
    from triton.backends.amd import driver as amd_driver

    def wrap(compile_module: Callable[..., Any]) -> Callable[..., Any]:
        def load_or_compile(src: str, name: str, *more: Any, **named: Any) -> Any:
            if server := active():
                with suppress(BuildError, ImportError, OSError):  # no C compiler, or an older C library
                    if library := driver_helper.library_for(
                        server.store, name, src, record=not server.strict
                    ):
                        return _load_extension(name, library)
            return compile_module(src, name, *more, **named)

        return load_or_compile

    patches.wrap(amd_driver, "compile_module_from_src", wrap, needs=["src", "name"])


@functools.cache  # kernels share launchers
def _load_extension(name: str, library: bytes) -> types.ModuleType:
    # The descriptor stays open: the dynamic loader would take a later file of that number for this one.
    _, path = open_memory_file(library)
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    loader.exec_module(module)
    return module


def record_every_config(patches: Patches, active: Active) -> None:
    """An autotuner with results on disk compiles only their winner, but a fresh node will time every config.

    So the others are compiled too, and neither loaded nor timed. Triton prunes once for each tuning key.
    """
    from triton.runtime.autotuner import Autotuner

    def wrap(prune: Callable[..., Any]) -> Callable[..., Any]:
        def prune_configs(tuner: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
            configs = prune(tuner, kwargs, *more, **named)
            if getattr(tuner, "cache_results", False) and (server := active()) and not server.strict:
                try:
                    _compile_configs(tuner, configs, kwargs)
                except MOVED as error:
                    warn_once(f"{needs.EVERY_CONFIG.without}: {error}")
            return configs

        return prune_configs

    patches.wrap(Autotuner, "prune_configs", wrap, needs=["kwargs"])


def _compile_configs(tuner: Any, configs: list[Any], kwargs: Mapping[str, Any]) -> None:
    # Triton keeps no results for configs with hooks, which may change what is compiled.
    if driver.active.get_current_target().backend == "hip" and not any(each.pre_hook for each in configs):
        run, arguments = tuner.fn.run, tuner.nargs.values()
        for options in [{**kwargs, **each.all_kwargs(), "warmup": True} for each in configs]:
            with suppress(Exception):  # the autotuner decides what a config's failure means
                run(*arguments, **options)
