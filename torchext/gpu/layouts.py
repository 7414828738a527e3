"""The strides that a GPU's kernel gives its results, where torch's meta kernel gives others.

They matter since an eager result may be a graph's input, and so part of its key.
"""

import math
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# torch does not tag these as pointwise, though their kernels lay out a result as those do.
_LIKE_POINTWISE = {"complex", "polar", "floor_divide", "heaviside"}
_CONTIGUOUS = {
    "glu_backward",
    "mse_loss_backward",
    "nll_loss_backward",
    "_log_softmax_backward_data",
    "normal",
}

_BATCH_NORMS = {"native_batch_norm_backward", "batch_norm_backward"}


def as_on_a_gpu(call: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`results` are meta tensors."""
    name = call._schema.name.removeprefix("aten::")
    is_pointwise = name in _LIKE_POINTWISE or torch.Tag.pointwise in call.tags
    if call._schema.is_mutable:  # only an empty `out` gets a new layout
        is_new = is_pointwise and isinstance(out := kwargs.get("out"), torch.Tensor) and not out.numel()
        return _of_pointwise(call, results, args, kwargs) if is_new else results
    if name in _BATCH_NORMS and results[0] is not None and not _keeps_channels_last(*args):
        return results[0].new_empty(results[0].shape), *results[1:]
    if name in ("convolution", "convolution_backward"):
        return _of_convolution(results, *(args[:2] if name == "convolution" else args[1:3]))
    if name in _CONTIGUOUS:
        return tree_map_only(torch.Tensor, lambda result: result.new_empty(result.shape), results)
    if is_pointwise:
        return _of_pointwise(call, results, args, kwargs)
    return results


def _keeps_channels_last(gradient: Any, image: Any, *rest: Any) -> bool:
    layouts, is_training = (torch.channels_last, torch.channels_last_3d), rest[5]
    return bool(is_training) and any(image.is_contiguous(memory_format=layout) for layout in layouts)


def _of_convolution(results: Any, image: Any, weight: Any) -> Any:
    """It depends on the library behind it."""
    layout = torch._C._conv_determine_backend_memory_format(image, weight, torch._C._ConvBackend.Miopen)
    return tree_map_only(
        torch.Tensor, lambda t: t.to(memory_format=layout) if t.dim() == weight.dim() else t, results
    )


def _of_pointwise(call: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The CPU's kernel orders dimensions as the GPU's does, so it is tried on tiny tensors."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs, results)) if isinstance(leaf, torch.Tensor)]
    if all(each.stride() == _contiguous(each.shape) for each in tensors):
        return results
    with suppress(RuntimeError):  # the CPU lacks this operator or type
        tiny_args, tiny_kwargs = tree_map_only(torch.Tensor, _tiny, (args, kwargs))
        tiny = iter(tree_leaves(call(*tiny_args, **tiny_kwargs)))
        return tree_map_only(
            torch.Tensor,
            lambda each: each.as_strided_(each.shape, _scaled(next(tiny), each.shape)),
            results,
        )
    return results


def _contiguous(shape: Any) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


def _tiny(tensor: Any) -> Any:
    shape = [min(size, 2) for size in tensor.shape]
    ones = torch.ones(1 << tensor.dim() + 1, dtype=tensor.dtype, device="cpu")
    is_dense = (
        sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        < tensor.numel()
    )
    return ones.as_strided(shape, [stride * (1 if is_dense else 2) for stride in _scaled(tensor, shape)])


def _scaled(tensor: Any, shape: Any) -> list[int]:
    """Strides for `shape` that are in the order of this tensor's."""
    pairs = [*zip(shape, tensor.stride(), strict=True)]
    return [stride and math.prod(size for size, other in pairs if 0 < other < stride) for _, stride in pairs]
