"""The results of the operators for which torch has no meta kernel or CPU kernel, or a wrong one.

Each function takes and returns meta tensors. None is registered with torch: a node's Dynamo breaks its graph
at such an operator, and so must a build's.
"""

from collections.abc import Callable
from typing import Any

import torch


def _by_channel(image: Any, dtype: Any = None) -> Any:
    """Statistics are accumulated in 32 bits or more."""
    return image.new_empty(image.size(1), dtype=dtype or torch.promote_types(image.dtype, torch.float32))


def _statistics(image: Any, *_: Any) -> tuple[Any, Any]:
    return _by_channel(image), _by_channel(image)


def _gathered_statistics(image: Any, means: Any, *_: Any) -> tuple[Any, Any]:
    return _statistics(means)


def _reduced_gradients(_: Any, image: Any, mean: Any, invstd: Any, weight: Any, *wanted: bool) -> Any:
    of_weight = image.new_empty(0) if weight is None else weight
    likes = zip((mean, mean, of_weight, of_weight), (wanted[0], *wanted), strict=True)
    return tuple(torch.empty_like(like) if is_wanted else None for like, is_wanted in likes)


def _gru_cell(gates: Any, _: Any, hidden: Any, *biases: Any) -> tuple[Any, Any]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.size(0), 5 * hidden.size(1))


def _gru_cell_backward(gradient: Any, workspace: Any, has_bias: bool) -> tuple[Any, ...]:
    rows, width = gradient.shape
    of_gates = [gradient.new_empty(rows, 3 * width) for _ in range(2)]
    of_biases = [gradient.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *of_gates, gradient.new_empty(rows, width), *of_biases


def _margin_loss(scores: Any, target: Any, reduction: int) -> tuple[Any, Any]:
    """Torch's meta kernel gives a single sample's loss one dimension too many."""
    return scores.new_empty(() if reduction else scores.shape[:-1]), scores.new_empty(target.shape)


def _attention_backward(*args: Any, scale: float | None = None, **kwargs: Any) -> Any:
    """Torch's meta kernel fails if it is given a scale, on which no shape depends."""
    return torch._library.utils.lookup_op("aten::_efficient_attention_backward")(*args, **kwargs)


SHAPES: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats": _gathered_statistics,
    "batch_norm_gather_stats_with_counts": _gathered_statistics,
    "batch_norm_elemt": lambda image, *_: torch.empty_like(image),
    "batch_norm_backward_reduce": _reduced_gradients,
    "batch_norm_backward_elemt": lambda _, image, *rest: torch.empty_like(image),
    "multilabel_margin_loss_forward": _margin_loss,
    "_efficient_attention_backward": _attention_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    # Whether a library computes the loss. Torch's own kernel gives the same shapes.
    **{
        f"_use_{library}_ctc_loss{form}": lambda *_: False
        for library in ("cudnn", "miopen")
        for form in ("", ".Tensor")
    },
}
