"""What can be read off a graph as Dynamo hands it over."""

import os
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree


def all_nodes(gm: Any) -> Iterator[Any]:
    """The nodes of the graph and of its subgraphs."""
    for module in gm.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def all_tensors(gm: Any, example_inputs: Sequence[Any]) -> Iterator[Any]:
    for value in (*example_inputs, *(node.meta.get("example_value") for node in all_nodes(gm))):
        leaves = pytree.tree_leaves(value) if isinstance(value, list | tuple | dict) else [value]
        yield from (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def gpu_indices(gm: Any, example_inputs: Sequence[Any]) -> list[int]:
    devices = {tensor.device for tensor in all_tensors(gm, example_inputs)}
    return sorted({device.index or 0 for device in devices if device.type == "cuda"})


def has_collectives(gm: Any) -> bool:
    """Only an operator's text is its name. A function's has its address, whose digits may spell c10d."""
    operators = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    return any(isinstance(node.target, operators) and "c10d" in str(node.target) for node in all_nodes(gm))


def is_strided(value: Any) -> bool:
    kinds = (torch._subclasses.FakeTensor, torch.Tensor, torch.nn.Parameter)
    return type(value) in kinds and value.layout == torch.strided


def overlapping(inputs: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """Each set of inputs whose memory may overlap, as their positions and storage offsets."""
    spans = []
    for position, value in enumerate(inputs):
        if is_strided(value):
            start = hint(value.storage_offset())
            steps = ((hint(n) - 1) * hint(step) for n, step in zip(value.shape, value.stride(), strict=True))
            span = (start * value.element_size(), (start + sum(steps) + 1) * value.element_size())
            spans.append((value.untyped_storage()._cdata, *span, position))
    groups: list[list[tuple[int, str]]] = []
    reached = (0, 0)
    for storage, start, end, position in sorted(spans):
        if (storage, start) >= reached:
            groups.append([])
        groups[-1].append((position, str(inputs[position].storage_offset())))
        reached = max(reached, (storage, end))
    return sorted(sorted(group) for group in groups if len(group) > 1)


def hint(size: Any) -> int:
    """A size's value in this call, read without adding a guard. One that data decides counts as 1."""
    return size if isinstance(size, int) else int(1 if size.node.hint is None else size.node.hint)


def operations(gm: Any) -> list[str]:
    """The names of the functions and methods that the graph calls."""
    targets = {node.target for node in all_nodes(gm) if node.op in ("call_function", "call_method")}
    return sorted({_name(target) for target in targets})


def _name(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def graph_name() -> str:
    """The Python function that Dynamo is compiling: `forward (model.py:12)`."""
    try:
        traced = torch._guards.TracingContext.try_get().traced_code
        code = ([each for each in traced if "/torch/_dynamo/" not in each.co_filename] or traced)[0]
    except (AttributeError, IndexError):
        return "a function"
    return code_name(code)


def traced_code() -> list[types.CodeType]:
    return list(getattr(torch._guards.TracingContext.try_get(), "traced_code", ()))


def code_name(code: types.CodeType) -> str:
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def input_names(gm: Any) -> list[str]:
    """Where Dynamo found each input: `L['x']`."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    names = (getattr(getattr(node, "_dynamo_source", None), "name", node.name) for node in placeholders)
    return [str(name() if callable(name) else name) for name in names]


def lowered_names(gm: Any, names: Sequence[str]) -> list[str]:
    """The same for a half that AOTAutograd made, as far as its inputs are those of Dynamo's graph."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    positions = (getattr(node.meta.get("desc"), "idx", len(names)) for node in placeholders)
    is_forward = not any("tangent" in node.name for node in placeholders)
    return [
        names[at] if is_forward and at < len(names) else node.name
        for node, at in zip(placeholders, positions, strict=True)
    ]
