"""Inductor's C++ for a graph's work on the CPU, and the test programs by which it picks vector instructions.

Inductor compiles for this very CPU. What goes into a pack is compiled for the vector instructions alone, so
it serves any CPU that has those. A node that misses leaves the kernel to Inductor's own cache and pool.
"""

import inspect
import platform
from pathlib import Path
from typing import Any

import torch

from torchext import needs, settings
from torchext.builders import Active
from torchext.inductor.fleet import is_rocm_node
from torchext.keys.values import hash_of
from torchext.modules.request import Request
from torchext.needs import private
from torchext.patching import Patches
from torchext.store.entry import ANY, HELPERS

_FILENAME = "kernel.so"
_CHANGE_NO_CODE = ("cpp.cxx", "cpp.threads", "cpp.dynamic_threads", "cpp.vec_isa_ok")  # beyond its source


def _request(cache: Any, given: dict[str, Any]) -> Request:
    config, isa = private("_inductor.config"), private("_inductor.cpu_vec_isa").pick_vec_isa()
    texts = {name: given.pop(name, None) or "" for name in ("main_code", "optimized_code")}
    names = (name for name in config._config if name.startswith("cpp.") and name not in _CHANGE_NO_CODE)
    flags = {
        "options": [f"{name}={value}" for name, value in (given | cache.cpp_compile_command_flags).items()],
        "config": [f"{name}={getattr(config, name)}" for name in (*names, "aot_inductor.debug_compile")],
        "vector instructions": [platform.machine(), isa, isa.build_arch_flags()],
    }
    return Request("Inductor", "cpp_kernel", ANY, flags=flags, texts=texts)


def _portable(original: Any) -> Any:
    def flags(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        for each in found if isinstance(found, tuple) else [found]:  # some releases add the linker's
            each[:] = [flag for flag in each if not flag.endswith("=native")]
        return found

    return flags


def patch(patches: Patches, codecache: Any, active: Active) -> None:
    def through_the_store(original: Any) -> Any:
        def load_async(cache: Any, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(original.__func__).bind(cache, *args, **kwargs)
            if not (is_rocm_node() and (server := active())):
                return original.__func__(*call.args, **call.kwargs)
            given = {
                name: value for name, value in call.arguments.items() if name not in ("cls", "submit_fn")
            }
            request = _request(cache, dict(given))

            def build(scratch: Path) -> Path:
                with (
                    Patches() as afresh,
                    private("_inductor.config").patch(cpp_cache_precompile_headers=False),
                ):
                    afresh.set_variable("TORCHINDUCTOR_CACHE_DIR", str(scratch))
                    afresh.wrap(private("_inductor.cpp_builder"), "_get_optimization_cflags", _portable)
                    afresh.set(cache, "cache", {})
                    afresh.set(cache, "_load_library", staticmethod(lambda path, key: path))
                    return Path(original.__func__(cache, **given)())

            is_for_a_pack = server.is_recorder or settings.flag(settings.TUNE)
            folder = Path(codecache.cache_dir())
            if is_for_a_pack:
                library = server.look_up(request, build, folder, _FILENAME)
            elif data := server.find(request):
                library = server.unpack(data, folder, _FILENAME)
            else:
                return original.__func__(*call.args, **call.kwargs)
            loaded = cache._load_library(str(library), f"c{request.prefix}")
            return lambda: loaded

        return classmethod(load_async)

    def remembering(original: Any) -> Any:
        """A strict node that has more instructions than the build had goes without those."""

        def check_build(isa: Any, code: str) -> bool:
            if not (is_rocm_node() and (server := active())):
                return bool(original(isa, code))
            key = hash_of([code, isa.build_arch_flags(), str(torch.__version__)])
            if server.store.get(HELPERS, key) is None:
                if server.strict or not original(isa, code):
                    return False
                server.store.cache.put(HELPERS, key, b"it compiles")
            server.use(HELPERS, key)
            return True

        return check_build

    if needs.CPU_KERNELS.is_available():
        patches.wrap(codecache.CppCodeCache, "load_async", through_the_store)
        patches.wrap(private("_inductor.cpu_vec_isa").VecISA, "check_build", remembering)
