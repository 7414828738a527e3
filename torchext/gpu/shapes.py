"""The results of the operators that only a GPU has, and for which torch has no meta kernel.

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


SHAPES: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats": _gathered_statistics,
    "batch_norm_gather_stats_with_counts": _gathered_statistics,
    "batch_norm_elemt": lambda image, *_: torch.empty_like(image),
    "batch_norm_backward_reduce": _reduced_gradients,
    "batch_norm_backward_elemt": lambda _, image, *rest: torch.empty_like(image),
}
