"""All that is known of the graphs and frames that earlier releases stored. See docs/formats.md.

The first release keyed a graph by the text of its code. Its keys have no stage. Neither it nor the second
lists what an entry depends on, or withholds strings. An entry of theirs hits unless it could be wrong.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchext.graphs import dependencies, inspection, replacements, storages
from torchext.graphs.description import users_code
from torchext.graphs.device_index import without_index
from torchext.graphs.entry import Entry
from torchext.graphs.key import SET_BY_CI, Place, make_key
from torchext.graphs.layouts import Assumption
from torchext.graphs.overlooked import ATTENTION_LIBRARY
from torchext.graphs.structure import user_kernel, users_text
from torchext.job.misses import Reason
from torchext.keys.differences import Difference
from torchext.keys.key import GRAPH, Key
from torchext.needs import private
from torchext.store import Store
from torchext.targets import Profile

_SIDE_TABLE = re.compile(r"\b(kernel_idx|constant_args_idx) = \d+")
# Code that depends on what such a key lacks: a kernel's autotuner, the number of threads, or an object.
_UNSAFE_CODE = re.compile(rb"'reset_to_zero'|'restore_value'|_arr\[|_(opaque|torchbind)_obj\d")
TOO_OLD = Difference(
    Reason.NEVER_SEEN,
    "an earlier torchext stored it under a key that misses what its code depends on; build it again",
)


def first_keys(key: Key, details: Any, pickler: Any, place: Place, names: Sequence[str]) -> list[Key]:
    """The first release's keys for the graph that has `key`. None if one could take another graph for it."""
    gm, distributed = details.gm, torch.distributed
    if key.stage != GRAPH or "autocast" not in key.unaided:
        return []
    launches = sum(bool(user_kernel(node)) for node in inspection.all_nodes(gm))
    code = "".join(each.code for each in gm.modules() if isinstance(each, torch.fx.GraphModule))
    if len(_SIDE_TABLE.findall(code)) != 2 * launches or any(map(_SIDE_TABLE.search, users_text(gm))):
        return []

    def neutral(value: Any) -> str | None:
        if type(value) is not str:
            return None
        text = _SIDE_TABLE.sub(r"\1", value if place.device is None else without_index(value, place.device))
        return text if text != value else None

    key = make_key(details, pickler, place._replace(groups=()), names, stand_in=users_code)
    with (
        _without_tensor_types(gm),
        private("_functorch._aot_autograd.autograd_cache").sanitize_gm_for_cache(gm),
    ):
        pickler.stand_in = neutral
        model = pickler.dumps((gm, replace(details.aot_config, aot_autograd_arg_pos_to_source=None)))
    options = {name: value for name, value in key.options.items() if name not in key.unaided}
    if distributed.is_available() and distributed.is_initialized() and inspection.has_collectives(gm):
        options["rank"] = repr(f"{distributed.get_rank()} of {distributed.get_world_size()}")
    key = replace(key, model=hashlib.sha256(model).hexdigest(), options=options, edition=1)
    return list(_spellings(key, place.profiles))


def keys_for(key: Key, firsts: Callable[[], Sequence[Key]]) -> Iterator[Key]:
    """All that earlier releases can have had for it. The first release's take time to make."""
    yield _built_in_ci(key)
    for each in firsts():
        yield from (each, _built_in_ci(each))


def in_form_of(stored: Key, key: Key, firsts: Callable[[], Sequence[Key]]) -> Key | None:
    """`key`, as the build that stored the other would have made it."""
    form = key if stored.edition == key.edition else None if stored.stage else next(iter(firsts()), None)
    return _built_in_ci(form) if form and stored.options.get(SET_BY_CI) == "True" else form


def _built_in_ci(key: Key) -> Key:
    return replace(key, options={**key.options, SET_BY_CI: "True"})


def refusal(store: Store, place: Place, key: Key) -> Difference | None:
    """Its own reason may quote anything."""
    why = "an earlier torchext could not store it; build it again to see why"
    return Difference(Reason.UNSTORABLE, why) if store.get(place.hints, key.digest) else None


def is_unfit_to_ship(entry: Entry) -> bool:
    """A node may use it, but it may hold a secret, so no new pack takes it."""
    return entry.depends is None


def is_unsafe(entry: Entry) -> bool:
    return not entry.key.stage and _UNSAFE_CODE.search(entry.body) is not None


def objection(
    entry: Entry, key: Key, assumptions: Sequence[Assumption], is_doubted: Callable[[], bool]
) -> Difference | None:
    if entry.depends is None and is_doubted():
        return TOO_OLD
    is_unknown = ATTENTION_LIBRARY in key.options.keys() - entry.key.options.keys()
    if is_unknown and any("attention" in each.operator for each in assumptions):
        return Difference(
            Reason.OTHER_OPTION, f"{ATTENTION_LIBRARY} is {key.options[ATTENTION_LIBRARY]} here"
        )
    return None


def _spellings(key: Key, profiles: Sequence[Profile]) -> Iterator[Key]:
    """The earliest have a figure for registers, and no attention library."""
    yield key
    options = {name: value for name, value in key.options.items() if name != ATTENTION_LIBRARY}
    for figure in (None, 65536, 131072):
        gpus = (
            p.identity.replace(" threads", f" registers={figure or p.registers} threads") for p in profiles
        )
        yield replace(key, gpu="; ".join(gpus), options=options)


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
