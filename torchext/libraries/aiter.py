"""AITER on the virtual GPU. Each operator's module is built or looked up, as on a node.

One that has no tensor on the GPU then runs, since its answer may choose a kernel. The others are faked.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchext.gpu import memory
from torchext.patching import Patches

_thread = threading.local()


class _Loaded(BaseException):
    """Ends an operator's call once it has its module. AITER catches an Exception."""


def _stop_if_asked() -> None:
    if getattr(_thread, "stops", False):
        raise _Loaded


def _on_the_virtual_gpu(declared: Any, fake: Any, native: Callable[..., Any]) -> Callable[..., Any]:
    """Some of AITER's fake forms return more than the operator does, and some operators have none."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [
            each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.is_cuda
        ]
        outer, _thread.stops = getattr(_thread, "stops", False), bool(tensors)
        try:
            with suppress(_Loaded):
                return native(*args, **kwargs)
        finally:
            _thread.stops = outer
        for tensor in tensors:
            memory.forget(tensor)
        if declared.__annotations__.get("return") in (None, "None"):
            return None
        return native(*args, **kwargs) if (faked := (fake or declared)(*args, **kwargs)) is None else faked

    return call


def patch(patches: Patches) -> None:
    """As soon as `aiter.jit.core` has been imported, before any operator is defined."""
    core = sys.modules["aiter.jit.core"]

    def guarding(original: Any) -> Any:
        def torch_compile_guard(*args: Any, **kwargs: Any) -> Any:
            register, declared = original(*args, **kwargs), kwargs.get("calling_func_")
            virtual = functools.partial(_on_the_virtual_gpu, declared, kwargs.get("gen_fake"))
            return (lambda native: register(virtual(native))) if declared else register

        return torch_compile_guard

    def stopping(original: Any) -> Any:
        def get_module(name: str) -> Any:
            module = original(name)
            if name != "module_aiter_core":  # which has the types of the arguments
                _stop_if_asked()
            return module

        return get_module

    def stopping_ctypes(original: Any) -> Any:
        def ctypes_call(*args: Any, **kwargs: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                if getattr(_thread, "stops", False):
                    with suppress(TypeError):  # it loads its library before it looks at its arguments
                        caller()
                _stop_if_asked()
                return caller(*args, **kwargs)

            caller = original(*args, **kwargs)
            return call

        return ctypes_call

    patches.wrap(core, "torch_compile_guard", guarding, needs=["gen_fake", "calling_func_"])
    patches.wrap(core, "get_module", stopping)
    if hasattr(core, "_ctypes_call"):
        patches.wrap(core, "_ctypes_call", stopping_ctypes)
