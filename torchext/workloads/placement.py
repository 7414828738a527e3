"""Puts a model and its inputs on the GPU, wherever they were built."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def place_model(model: Any, dtype: Any) -> None:
    """In place, so tied weights stay tied and an optimizer keeps its parameters."""
    if not isinstance(model, torch.nn.Module):
        return
    for module in model.modules():
        for tensor in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                placed = _on_gpu(tensor, None)
                if isinstance(tensor, torch.nn.Parameter):
                    placed = torch.nn.Parameter(placed, tensor.requires_grad)
                    vars(placed).update(vars(tensor))
                torch.utils.swap_tensors(tensor, placed)
    model.to(device="cuda", dtype=dtype)


def place_inputs(inputs: Any, dtype: Any) -> Any:
    """Where some inputs are on the GPU already, those on the CPU are taken to belong there."""
    placed = any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(inputs))
    moved: dict[int, Any] = {}  # Dynamo traces one tensor given twice as one input

    def move(tensor: Any) -> Any:
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor if placed and tensor.is_cpu else _on_gpu(tensor, dtype)
        return moved[id(tensor)]

    return tree_map_only(torch.Tensor, move, inputs)


def _on_gpu(tensor: Any, dtype: Any) -> Any:
    # An 8-bit float is a choice of the model's, which a dtype for the whole model does not undo.
    dtype = dtype if dtype and tensor.is_floating_point() and tensor.element_size() > 1 else tensor.dtype
    if tensor.is_meta:
        placed = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cuda")
    else:
        placed = tensor.detach().to("cuda", dtype)
    vars(placed).update({name: mark for name, mark in vars(tensor).items() if "dynamo" in name})
    return placed.requires_grad_(tensor.requires_grad)
