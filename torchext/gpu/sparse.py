"""Operators on sparse tensors. Many only call others, and the CPU computes those that need a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

KEYS = ("SparseCUDA", "SparseCsrCUDA")


def own_or_on_host(name: str, key: str) -> Callable[..., Any]:
    own = torch.library.get_kernel(name, key)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return own.call_boxed(keys, *args, **kwargs)
        except torch.AcceleratorError:
            return on_host(torch._library.utils.lookup_op(name), args, kwargs)

    return kernel


def on_host(call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """How many elements a sparse result has depends on values, so these are read as a program would."""
    pairs: dict[int, tuple[Any, Any]] = {}

    def copy(tensor: Any) -> Any:
        made = tensor.detach().cpu()
        made = made.float() if made.dtype == half else made  # few of the CPU's kernels take it
        pairs[id(made)] = made, tensor
        return made

    def moved(result: Any) -> Any:
        if id(result) not in pairs:
            return (result.to(half) if half and result.dtype == torch.float32 else result).to(device)
        written = pairs[id(result)][1]
        return written.copy_(result.to(device, written.dtype))

    first = next(leaf for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "is_cuda", False))
    device, half = first.device, first.dtype if first.dtype in (torch.float16, torch.bfloat16) else None
    host_args, host_kwargs = tree_map_only(torch.Tensor, copy, (args, kwargs))
    return tree_map_only(torch.Tensor, moved, call(*host_args, **host_kwargs))
