"""Inputs that share a storage. AOTAutograd writes to them and views them through one of the set."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torchext.graphs.inspection import is_strided
from torchext.keys.key import Key


def shared(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of each such set."""
    sets = defaultdict[int, list[int]](list)
    for position, value in enumerate(inputs):
        if is_strided(value):
            sets[value.untyped_storage()._cdata].append(position)
    return [each for each in sets.values() if each[1:]]


def viewed(metadata: Any) -> set[int]:
    """The inputs that are outputs, or whose views are. `metadata` is AOTAutograd's."""
    return {each.base_idx for each in metadata.output_info if each.output_type.name.endswith("_input")}


def matters(key: Key, metadata: Any) -> bool:
    """Whether the code depends on how those inputs share their storages, or was made for others that did."""
    inputs, used = metadata.input_info, viewed(metadata)
    if any(each.dtype == "SymInt" for each in key.described):  # or else the key says which overlap
        used |= {at for at, each in enumerate(inputs) if each.mutates_data}
    return len(inputs) != len(key.described) or not used.isdisjoint(at for each in key.shared for at in each)
