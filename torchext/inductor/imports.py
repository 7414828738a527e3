"""A start from frames has no use for Inductor's compiler, which takes longer to import than all that is left.

Torch imports it for small things, as does a graph's code. Here that waits for the first miss.
"""

import functools
import importlib.util
import re
import sys
import types
from typing import Any

import torch

from torchext.needs import private
from torchext.patching import Patches

_ALIGN = "from torch._inductor.codegen.memory_planning import _align as align"
_EXTERNAL = "from torch._inductor.select_algorithm import extern_kernels"
_PACKAGES = ("_inductor", "_inductor.runtime", "_functorch", "_functorch._aot_autograd")
_NOT_DEBUGGED = types.SimpleNamespace(RECORD_GRAPH_EXECUTION=False)  # all that a graph's call wants of it
IN_TORCH = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_int_mm", "_scaled_mm"}  # of `extern_kernels`


def patch(patches: Patches) -> None:
    def get_compiler_config(wrapper: Any) -> Any:
        with private("_inductor.config").patch(wrapper.config):
            return torch._inductor.config.get_config_copy()

    def later(original: Any) -> Any:
        def get_compiler_fn(backend: Any) -> Any:
            if type(backend) not in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
                return original(backend)

            @functools.wraps(backend)
            def debugged(*args: Any, **kwargs: Any) -> Any:
                return original(backend)(*args, **kwargs)

            debugged.__name__ = backend.compiler_name
            vars(debugged).update(_torchdynamo_orig_backend=backend, _compiler_name=backend.compiler_name)
            if hasattr(backend, "get_compiler_config"):
                vars(debugged)["get_compiler_config"] = backend.get_compiler_config
            return debugged

        return get_compiler_fn

    patches.set(torch._TorchCompileInductorWrapper, "get_compiler_config", get_compiler_config)
    patches.wrap(private("_dynamo.eval_frame"), "get_compiler_fn", later)
    settings = vars(private("_inductor.config"))  # it takes no attribute that is not a setting
    if choices := settings.get("_serialize_inductor_choices"):
        patches.on_undo(lambda: settings.update(_cache_config_serializer=choices))
        settings["_cache_config_serializer"] = functools.partial(_if_any_choices, choices)


def _if_any_choices(serialize: Any, values: dict[str, Any]) -> None:
    """Nobody has registered any with a module that is not imported."""
    if values.get("inductor_choices_class") or "torch._inductor.choices" in sys.modules:
        serialize(values)


def for_a_trace() -> None:
    """Dynamo counts on what this imports."""
    importlib.import_module("torch._dynamo.repro.after_dynamo")


def _submodule(package: str, name: str) -> Any:
    """Torch's code names some without importing them. This stays, since the graphs that were loaded do."""
    if name == "debug" and sys._getframe(1).f_globals["__name__"] == "torch._inductor.output_code":
        return _NOT_DEBUGGED
    if not importlib.util.find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def load(graph: Any, _: Any, constants: Any) -> tuple[Any, dict[str, Any]]:
    """Torch's `cache_hit_post_compile`, less its logs and a hook for its tests."""
    for package in map(private, _PACKAGES):
        package.__getattr__ = functools.partial(_submodule, package.__name__)
    graph.after_deserialization(constants)
    return graph, {}


def trim(graph: Any) -> None:
    """Takes those imports out of a compiled graph's code, if all that it names is there without them."""
    source = graph.source_code
    code = re.sub(r"(?m)^ *(#|from |import ).*", "", source).replace("inductor_ops.", "torch.ops.inductor.")
    try:
        for name in set(re.findall(r"\btorch\.([\w.]+)", code)):
            functools.reduce(getattr, name.split("."), torch)
    except AttributeError:  # such as an operator that Inductor defines
        private("_inductor.compile_fx")
    if not re.search(r"\balign\(", code):
        source = source.replace(_ALIGN, "")
    if IN_TORCH.issuperset(re.findall(r"extern_kernels\.(\w+)", code)):
        source = source.replace(_EXTERNAL, "extern_kernels = torch")
    graph.source_code, graph.cache_key = source, private("_inductor.codecache").code_hash(source)
