"""Graphs, frames and slices, in plain data."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchext.bundle import CodeObject, Slice
from torchext.errors import BundleError
from torchext.keys.differences import in_words, short_name
from torchext.keys.key import BACKWARD, FORWARD, FRAME, VLLM, Key
from torchext.keys.options import autocast_of, has_gradients, mode_of
from torchext.store.entry import split_head
from torchext.store.provenance import profile_of_gpu

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
UNNAMED = "a function"
_WEIGHT = re.compile(r"\._(parameters|buffers)\[")
_FORMS = {FORWARD: "lowered forward", BACKWARD: "lowered backward", VLLM: "vLLM's model"}
_INPUTS_SHOWN = 4


@dataclass(frozen=True)
class Stored:
    """A graph or a frame, as far as its entry's first line tells."""

    key: Key
    profile: str  # the identity
    document: dict[str, Any]
    label: str

    @classmethod
    def read(cls, name: str, data: bytes) -> "Stored | None":
        try:
            head = split_head(data)[0]
            key = Key.from_json(head["key"])
            document = {"key": name, "function": str(head.get("name", UNNAMED))}
            document |= {} if key.stage == FRAME else _graph(key, head)
            return cls(key, profile_of_gpu(key.gpu), document, _label(document))
        except MALFORMED:
            return None


def _graph(key: Key, head: dict[str, Any]) -> dict[str, Any]:
    tensors = [item for item in key.described if item.shape]
    needs_them = key.stage in _FORMS or any("requires_grad=True" in item.rest for item in tensors)
    return {
        "form": _FORMS.get(key.stage, "whole"),
        "training": has_gradients(key.options) and needs_them,
        "autocast": autocast_of(key.options),
        "mode": mode_of(key.options),
        "inputs": [
            {"name": short_name(item.name), "dtype": str(item.dtype), "shape": str(item.shape)}
            for item in tensors
            if not _WEIGHT.search(item.name)
        ],
        "weights": dict(Counter(str(item.dtype) for item in tensors if _WEIGHT.search(item.name))),
        "guards": head["guards"] and short_name(in_words(head["guards"], key)),
        "needs": dict(head["needs"]),
        "untimed": sorted(map(str, (head.get("untimed") or {}).values())),
    }


def _label(graph: dict[str, Any]) -> str:
    if "inputs" not in graph:
        return str(graph["function"])
    inputs = [f"{_variable(each['name'])} {each['dtype']}{each['shape']}" for each in graph["inputs"]]
    if inputs[_INPUTS_SHOWN + 1 :]:
        inputs[_INPUTS_SHOWN:] = [f"{len(inputs) - _INPUTS_SHOWN} more inputs"]
    inputs += (f"{count} {dtype} weight{'s' * (count > 1)}" for dtype, count in graph["weights"].items())
    how = [
        "training" if graph["training"] else "inference",
        graph["form"] != "whole" and graph["form"],
        graph["autocast"] and f"autocast {graph['autocast']}",
        graph["mode"],
        *(f"{what} {value}" for what, value in graph["needs"].items()),
    ]
    return ": ".join(filter(None, [", ".join([graph["function"], *filter(None, how)]), ", ".join(inputs)]))


def _variable(name: str) -> str:
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name)


def usage(each: Slice) -> dict[str, int | None]:
    """What a slice takes of a GPU."""
    launch = each.launch
    try:
        code = CodeObject.parse(each.code)
        kernel = code.kernel(launch.symbol)
    except BundleError:  # other tools bundle bitcode too
        return {}
    return {
        "warps": launch.warps,
        "wave_size": kernel.wave_size,
        "vgprs": kernel.vgprs,
        "agprs": kernel.agprs,
        "sgprs": kernel.sgprs,
        "spills": kernel.vgpr_spills + kernel.sgpr_spills,
        "vgpr_spills": kernel.vgpr_spills,
        "sgpr_spills": kernel.sgpr_spills,
        "private_bytes": kernel.private_bytes,
        "lds": kernel.static_lds + launch.lds,
        "occupancy": code.occupancy(launch),
    }
