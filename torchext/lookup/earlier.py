"""A graph's key as earlier packs have it. The very first made it from its code's text, which tells less."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchext.graphs import dependencies, inspection, replacements, storages
from torchext.graphs.device_index import without_index
from torchext.graphs.key import Place, make_key
from torchext.graphs.overlooked import ATTENTION_LIBRARY
from torchext.graphs.structure import user_kernel, users_text
from torchext.keys.key import GraphKey
from torchext.needs import private
from torchext.targets import Profile

_SIDE_TABLE = re.compile(r"\b(kernel_idx|constant_args_idx) = \d+")
# Code that depends on what such a key lacks: a kernel's autotuner, the number of threads, or an object.
_UNSAFE_CODE = re.compile(rb"'reset_to_zero'|'restore_value'|_arr\[|_(opaque|torchbind)_obj\d")
TOO_OLD = "an earlier torchext stored it under a key that misses what its code depends on; build it again"


def first_edition(details: Any, pickler: Any, place: Place, names: Sequence[str]) -> GraphKey:
    """By its structure too, but with its rank, its groups' names, and what `Pickler.is_earlier` keeps."""
    pickler.is_earlier, distributed = True, torch.distributed
    key = replace(make_key(details, pickler.dumps, place._replace(groups=()), names), edition=1)
    if distributed.is_available() and distributed.is_initialized() and inspection.has_collectives(details.gm):
        rank = f"{distributed.get_rank()} of {distributed.get_world_size()}"
        return replace(key, options={**key.options, "rank": repr(rank)})
    return key


def released_key(key: GraphKey, details: Any, pickler: Any, index: int | None) -> GraphKey | None:
    """None for a graph that such a key could take for another."""
    if "autocast" not in key.unaided:
        return None
    gm = details.gm
    launches = sum(bool(user_kernel(node)) for node in inspection.all_nodes(gm))
    code = "".join(each.code for each in gm.modules() if isinstance(each, torch.fx.GraphModule))
    if len(_SIDE_TABLE.findall(code)) != 2 * launches or any(map(_SIDE_TABLE.search, users_text(gm))):
        return None

    def neutral(text: str) -> str:
        return _SIDE_TABLE.sub(r"\1", text if index is None else without_index(text, index))

    with (
        _without_tensor_types(gm),
        private("_functorch._aot_autograd.autograd_cache").sanitize_gm_for_cache(gm),
    ):
        pickler.neutral = neutral
        model = pickler.dumps((gm, replace(details.aot_config, aot_autograd_arg_pos_to_source=None)))
    options = {name: value for name, value in key.options.items() if name not in key.unaided}
    return replace(key, model=hashlib.sha256(model).hexdigest(), options=options)


def spellings(key: GraphKey, profiles: Sequence[Profile]) -> Iterator[GraphKey]:
    """The earliest have a figure for registers, and no attention library."""
    yield key
    options = {name: value for name, value in key.options.items() if name != ATTENTION_LIBRARY}
    for figure in (None, 65536, 131072):
        gpus = (
            p.identity.replace(" threads", f" registers={figure or p.registers} threads") for p in profiles
        )
        yield replace(key, gpu="; ".join(gpus), options=options)


def is_unsafe(body: bytes) -> bool:
    return _UNSAFE_CODE.search(body) is not None


def may_be_wrong(gm: Any, inputs: Sequence[Any], has_floats: bool, result: Any) -> bool:
    """Whether an earlier entry for this graph could rest on what it does not record."""
    if (metadata := getattr(result, "runtime_metadata", None)) is None:  # lowered, so only Inductor made it
        return bool(replacements.in_the_compilers(replacements.INDUCTOR))
    dtypes = [getattr(each, "dtype", None) for each in inputs]
    # It takes such a view of any input that had the same storage.
    has_twins = len(metadata.input_info) != len(inputs) or any(
        dtypes.count(dtypes[at]) > 1 for at in storages.viewed(metadata)
    )
    return has_floats or has_twins or dependencies.is_unusual(gm)


@contextmanager
def _without_tensor_types(gm: Any) -> Iterator[None]:
    """Dynamo annotates an input with its class, which differs between fake and real tensors."""
    typed = {
        node: node.type
        for node in inspection.all_nodes(gm)
        if isinstance(node.type, type) and issubclass(node.type, torch.Tensor)
    }
    _retype(dict.fromkeys(typed))
    try:
        yield
    finally:
        _retype(typed)


def _retype(types: Mapping[Any, Any]) -> None:
    for node, kind in types.items():
        node.type = kind
    for module in {node.graph.owning_module for node in types} - {None}:
        module.recompile()
