"""Which ranks to trace: enough to meet each kind, by comparing what the traced ones compile.

A rank is a point in a mesh. A box whose opposite corners compile the same is taken to be of one kind.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Set

from torchext.rehearsal.messages import World

Box = tuple[range, ...]  # along each dimension, what its positions add to the rank


def dimensions(world: World, groups: Iterable[tuple[int, ...]]) -> Box:
    """The mesh that rank 0's evenly spaced groups show, the outermost dimension first."""
    spaced = [
        group for group in groups if group[1:] and group == tuple(range(0, group[-1] + 1, group[1] or 1))
    ]
    edges = {world.per_node, *(edge for group in spaced for edge in (group[1], group[1] * len(group)))}
    strides = [1]
    for edge in sorted(edges | {world.size}):
        if edge > strides[-1] and edge % strides[-1] == 0 and world.size % edge == 0:
            strides.append(edge)
    return tuple(range(0, end, stride) for stride, end in itertools.pairwise(strides))[::-1]


def explore(
    mesh: Box, compiled: Mapping[int, Set[object]], widened: Set[int] = frozenset()
) -> Iterator[set[int]]:
    """Yields ranks, and expects each in `compiled` when it is resumed. Rank 0 is there from the start.

    Those in `widened` took a dynamic graph in place of a static one, which another of their kind may have.
    """

    def is_alike(first: int, last: int) -> bool:
        # Rank 0 often does more than the others, such as evaluating.
        return compiled[last] == compiled[first] or any(
            compiled[lesser] <= compiled[greater] and (greater == 0 or lesser in widened)
            for lesser, greater in ((first, last), (last, first))
        )

    yield {last := _corners(mesh)[1]}
    if is_alike(0, last):
        return
    yield {rank for line in mesh for rank in (line[-1], last - line[-1])}
    boxes = [
        mesh := tuple(
            line for line in mesh if not (is_alike(0, line[-1]) and is_alike(last - line[-1], last))
        )
    ]
    while boxes:
        yield {rank for box in boxes for rank in _corners(box)}
        boxes = [part for box in boxes if not is_alike(*_corners(box)) for part in _split(box, mesh)]


def _corners(box: Box) -> tuple[int, int]:
    return sum(line[0] for line in box), sum(line[-1] for line in box)


def _split(box: Box, mesh: Box) -> list[Box]:
    """The first and the last are the likeliest to be special, so they go first and the middle follows."""
    at, line = next((at, line) for at, line in enumerate(box) if len(line) > 1)
    cut = 1 if line[0] == 0 else len(line) - 1 if line[-1] == mesh[at][-1] else len(line) // 2
    return [(*box[:at], part, *box[at + 1 :]) for part in (line[:cut], line[cut:])]
