"""A graph that a frame calls: what its entry's key would have checked, for a process that never sees it."""

import json
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchext.graphs import inspection
from torchext.graphs.description import custom_overloads, is_foreign
from torchext.graphs.entry import Entry, Unstorable
from torchext.graphs.key import Place, transforms
from torchext.graphs.structure import without_device
from torchext.keys.key import Key
from torchext.keys.withholding import Words
from torchext.needs import private

Piece = tuple[str, str | None, int | str | None]  # an entry's key as JSON, its guards, and its GPU
Glue = tuple[
    str, dict[str, bool]
]  # DDP's code, and each piece that it calls with whether that has one result


class CalledGraph:
    """Made before a compile changes `gm`. Raises `Unstorable`."""

    def __init__(self, gm: Any, inputs: Sequence[Any], device: int) -> None:
        if any(isinstance(each, list | tuple | dict) for each in inputs) or "cudagraph_annotation" in gm.meta:
            raise Unstorable("Inductor wraps its graph in code that is not stored")
        if inspection.has_collectives(gm):
            raise Unstorable("its graph names process groups")
        placeholders = zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True)
        self.sources = [node.meta["grapharg"].source for node, each in placeholders if torch.is_tensor(each)]
        self.operations = inspection.operations(gm)
        self.expressions: set[str] = set()  # for the Python that a compile runs
        self.numbers: set[int] = set()
        self.targets = [node.target for node in inspection.all_nodes(gm)]
        self.is_for_one_device = inspection.gpu_indices(gm, inputs) not in ([], [device])
        self.pieces: list[Piece | None] = []
        self.glue: Glue | None = None
        self._device = device
        applied = transforms(gm, inputs, self.operations, torch.is_grad_enabled())
        for node in inspection.all_nodes(gm):
            self._inspect(node, applied)

    def _inspect(self, node: Any, applied: list[str]) -> None:
        if node.op == "get_attr" and torch.is_tensor(node.meta.get("example_value")):
            raise Unstorable("a tensor's values are written into its graph")
        if node.op == "call_method" and is_foreign(getattr(torch.Tensor, node.target, None)):
            raise Unstorable(f"Tensor.{node.target} has been replaced")
        values: list[Any] = []
        torch.fx.node.map_aggregate((node.args, node.kwargs), values.append)
        self.numbers.update(each for each in values if type(each) is int)
        self.expressions |= {f"operator({str(each)!r}, {applied})" for each in custom_overloads(node.target)}
        if is_foreign(node.target):
            self.expressions.add(f"source({node.target.__module__!r})")
        if without_device(node, node.args, node.kwargs, self._device) != (node.args, node.kwargs):
            self.is_for_one_device = True

    def add(self, entry: Entry | None, place: Place, words: Words) -> None:
        """Its whole entry, or that of DDP's next piece."""
        index = "current" if place.device == self._device else place.device
        key = entry and entry.key.withheld(words).to_json()  # a node may have hit an earlier graph
        self.pieces.append((json.dumps(key, sort_keys=True), entry.guards, index) if entry else None)

    def finish(self, compiled: Any) -> None:
        if isinstance(compiled, torch.fx.GraphModule):
            nodes = compiled.graph.nodes
            if any(
                each.op in ("get_attr", "call_method")
                or (each.op == "call_function" and each.target is not operator.getitem)
                for each in nodes
            ):
                raise Unstorable("DDP has left some of its graph uncompiled")
            calls = (each.target for each in nodes if each.op == "call_module")
            # An input is named after its place, with the keys that lead there.
            inputs = compiled.graph.find_nodes(op="placeholder")
            names = {
                name: f"input_{n}_" for n, each in enumerate(inputs) for name in (each.name, each.target)
            }
            self.glue = (
                re.sub(r"(?<![.\w])\w+", lambda word: names.get(word[0], word[0]), compiled.code),
                {name: getattr(compiled, name).unwrap_singleton_tuple for name in calls},
            )
        if None in self.pieces or len(self.pieces) != (len(self.glue[1]) if self.glue else 1):
            raise Unstorable("its graph is not stored whole")


def where(piece: Piece, place: Place) -> tuple[Key, str | None, Place]:
    """For a look-up by a frame that is at `place`."""
    key, guards, index = piece
    device = place.device if isinstance(index, str) else index
    return Key.from_json(json.loads(key)), guards, Place(place.profiles, device)


def wrappers(installed: Any) -> list[str]:
    """What Dynamo has put around the backend's function. Only `without_modes` can be made again."""
    inner = private("_dynamo.eval_frame").innermost_fn(installed)
    if not str(getattr(inner, "__globals__", {}).get("__name__")).startswith("torch._dynamo."):
        return []
    if inner.__name__ != "_clear_modes_wrapper":
        raise Unstorable("Dynamo wraps its graph in code that is not stored")
    return [inner.__name__]


def without_modes(graph: Callable[..., Any]) -> Callable[..., Any]:
    """The trace has applied torch's function modes, so the graph runs without them."""
    clearing = private("_dynamo.utils").temporarily_clear_torch_function_mode_stack
    return torch.compiler.disable(clearing()(graph))  # type: ignore[no-any-return]


def joined(pieces: Sequence[Callable[[list[Any]], Any]], glue: Glue | None) -> Callable[..., Any]:
    """What Dynamo's bytecode calls."""
    if glue is None:
        return torch.compiler.disable(lambda *args: pieces[0](list(args)))  # type: ignore[no-any-return]

    def call(piece: Callable[[list[Any]], Any], is_single: bool) -> Callable[..., Any]:
        return lambda *args: piece(list(args))[0] if is_single else piece(list(args))

    calls = {
        name: call(piece, is_single) for piece, (name, is_single) in zip(pieces, glue[1].items(), strict=True)
    }
    exec(glue[0], names := {"torch": torch})
    return torch.compiler.disable(types.MethodType(names["forward"], types.SimpleNamespace(**calls)))  # type: ignore[no-any-return]
