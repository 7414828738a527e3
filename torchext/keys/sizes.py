"""The sizes of a graph's inputs, as plain data."""

from typing import Any, NamedTuple

from torchext.keys.values import hash_of

# Each input's sizes and strides, with None for those that vary. A number is as a lone stride.
Hint = dict[str, list[list[int | None]]]


class Signature(NamedTuple):
    function: str
    kind: str  # of the store's entries, for its hint
    prefix: str  # of their keys. It stands for the inputs' names, types and dimensions
    hint: Hint
    example: dict[str, list[int | None]]  # the sizes that it was traced with

    @property
    def family(self) -> tuple[str, str]:
        return self.function, self.prefix

    @property
    def key(self) -> str:
        return self.prefix + hash_of(self.hint)[:32]


def varying(hint: Hint) -> set[tuple[Any, ...]]:
    found: set[tuple[Any, ...]] = set()
    for name, (sizes, strides) in hint.items():
        found |= {(name, at) for at, size in enumerate(sizes) if size is None}
        found |= {(name,)} if None in sizes or None in strides else set()
    return found
