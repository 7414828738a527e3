"""Patch group: every operator's `cuda` kernel is replaced, so eager code runs on the virtual GPU.

That covers moving a model, the code between two graphs, an optimizer's state, and the tensors that
Inductor makes while it folds constants.
"""

import functools
import itertools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchext.errors import TorchextError
from torchext.gpu import host_weights, memory, overrides, sparse
from torchext.gpu.evaluate import evaluate
from torchext.gpu.failures import describe
from torchext.gpu.stand_ins import untraced
from torchext.gpu.state import VirtualGpu
from torchext.patching import Patches, expect
from torchext.targets import Profile

# These have one kernel for all devices, which calls the device's code without the dispatcher.
_DEVICE_COMPOSITES = [
    f"aten::{name}"
    for name in ("copy_", "convolution", "convolution_backward", "ldexp.Tensor", "ldexp_", "ldexp.out")
]

# These would call into MIOpen in the same way. Dynamo does not trace them, so any decomposition serves.
_RECURRENT = [
    f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]

_libraries: dict[str, Any] = {}
_replaced: set[str] = set()
_thread = threading.local()
_modules = 0  # how many had been imported when operators were last looked for


def _library(namespace: str) -> Any:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


@untraced
def _evaluate(name: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(sys.modules) != _modules:
        replace_kernels()
    overrides.launch_kernels(name, args, kwargs)
    return evaluate(name, *args, **kwargs)


def replace(name: str, kernel: Callable[..., Any], key: str = "CUDA") -> None:
    _replaced.update([name] if key == "CUDA" else [])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        _library(name.partition("::")[0]).m.impl(name, getattr(torch._C.DispatchKey, key), kernel, False)


def replace_kernels() -> None:
    """Cover the operators registered so far. A model's imports may register more."""
    global _modules
    _modules = len(sys.modules)
    for name in _python_operators() - _replaced:
        replace(name, _body_or_shapes(name))
    # The CPU wheel has no cuda kernels to go by. There, what has a CPU kernel has a cuda one too.
    key = "CUDA" if torch.backends.cuda.is_built() else "CPU"
    native = {*_DEVICE_COMPOSITES, *torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    for name in native - _replaced:
        replace(name, functools.partial(_evaluate, name))


def _python_operators() -> set[str]:
    """The custom operators whose kernel for `cuda` is a Python function."""
    entries = (entry.split("/") for entry in torch.library._impls)
    keys = ("CUDA", "CompositeExplicitAutograd")
    names = {f"{space}::{name}" for space, name, key in entries if key in keys and space != "aten"}
    return {name for name in names if torch._C._dispatch_has_kernel(name)}


def _body_or_shapes(name: str) -> Callable[..., Any]:
    """The body runs for the Triton kernels that it launches. It may also call code that needs a real GPU."""
    body = torch.library.get_kernel(name, "CUDA")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        import triton

        outer, _thread.is_in_body = is_in_body(), True
        try:
            return body.call_boxed(keys, *args, **kwargs)
        except (TorchextError, triton.TritonError):
            raise
        except Exception as error:
            VirtualGpu.current.note(
                f"Triton kernels inside {name} may be missing; it stopped at {describe(error)[0]}"
            )
            return evaluate(name, *args, **kwargs)
        finally:
            _thread.is_in_body = outer

    return untraced(kernel)


def is_in_body() -> bool:
    """Whether this is a custom operator's Python. If that raises, its fake implementation answers."""
    return getattr(_thread, "is_in_body", False)


def _on_device(original: Callable[..., Any]) -> Callable[..., Any]:
    """Storages bypass the dispatcher and would ask the caching allocator for memory."""

    def new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is not None and torch.device(device).type == "cuda":
            return memory.allocate_storage(args[0] if args else 0, torch.device(device).index)
        return original(cls, *args, **kwargs, **({} if device is None else {"device": device}))

    return new


def install(patches: Patches) -> None:
    patches.on_undo(_remove_kernels)
    replace_kernels()
    torch.cuda._register_triton_kernels()  # for block-sparse products, as when a real GPU is first used
    for key in sparse.KEYS:
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            replace(name, untraced(sparse.own_or_on_host(name, key)), key)
    host_weights.install(patches)
    for name, key in itertools.product(_RECURRENT, ("CUDA", "AutogradCUDA")):
        decompose = torch._library.utils.lookup_op(f"aten::{name}").decompose
        replace(f"aten::{name}", untraced(decompose), key)
    _library("_").fallback(_evaluate, "CUDA")
    patches.set(torch.UntypedStorage, "__new__", staticmethod(_on_device(torch.UntypedStorage.__new__)))
    patches.set(torch._C._dynamo.guards, "_empty_strided_cuda", untraced(memory.allocate))


def _remove_kernels() -> None:
    for library in _libraries.values():
        library._destroy()
    _libraries.clear()
    _replaced.clear()


def check(profile: Profile) -> None:
    small = torch.arange(3, device="cuda") + torch.tensor([1, 1, 1], device="cuda")
    expect(
        "a sum on the device", (type(small), small.is_cuda, small.tolist()), (torch.Tensor, True, [1, 2, 3])
    )
    huge = torch.empty(1 << 20, 1 << 20, device="cuda")
    expect("the shape of a product", (huge @ huge[:, :8]).shape, (1 << 20, 8))
