"""Patch group: every operator's `cuda` kernel is replaced, so eager code runs on the virtual GPU.

That covers moving a model, the code between two graphs, an optimizer's state, and the tensors that
Inductor makes while it folds constants.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchext.inductor.virtual import memory
from torchext.inductor.virtual.checks import expect
from torchext.inductor.virtual.evaluate import evaluate
from torchext.patching import Patches
from torchext.targets import Profile

# These have one kernel for all devices, which calls the device's code without the dispatcher.
_DEVICE_COMPOSITES = ("aten::copy_", "aten::convolution", "aten::convolution_backward")

# These would call into MIOpen in the same way. Dynamo does not trace them, so any decomposition serves.
_RECURRENT = [
    f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]

_libraries: dict[str, Any] = {}
_replaced: set[str] = set()


def _library(namespace: str) -> Any:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


@functools.cache
def _untraced() -> Callable[..., Any]:
    """Between two graphs Dynamo compiles every Python frame that it meets, and would compile this one."""
    return torch.compiler.disable(evaluate)  # type: ignore[no-any-return]


def _kernel(name: str) -> Callable[..., Any]:
    return functools.partial(_untraced(), name)


def replace_kernels() -> None:
    """Cover the operators registered so far. A model's imports may register more."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    # The CPU wheel has no cuda kernels to go by. There, what has a CPU kernel has a cuda one too.
    for name in [*_DEVICE_COMPOSITES, *registered("CUDA" if torch.backends.cuda.is_built() else "CPU")]:
        namespace = name.partition("::")[0]
        # A kernel in Python makes its own tensors, and the Triton kernels that it launches are wanted.
        if name in _replaced or (namespace != "aten" and _is_python_kernel(name)):
            continue
        _replaced.add(name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            _library(namespace).m.impl(name, torch._C.DispatchKey.CUDA, _kernel(name), False)


def _is_python_kernel(name: str) -> bool:
    return any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in ("CUDA", "CPU"))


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
    for name, key in itertools.product(_RECURRENT, ("CUDA", "AutogradCUDA")):
        decompose = torch._library.utils.lookup_op(f"aten::{name}").decompose
        _library("aten").impl(name, torch.compiler.disable(decompose), key)
    _library("_").fallback(_untraced(), "CUDA")
    patches.set(torch.UntypedStorage, "__new__", staticmethod(_on_device(torch.UntypedStorage.__new__)))
    patches.set(torch._C._dynamo.guards, "_empty_strided_cuda", memory.allocate)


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
