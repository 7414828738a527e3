"""Data whose length differs by rank. No build can trace each rank's first graph, and so none is made.

A later rank is told which sizes varied for earlier ones, and traces a dynamic graph at once, as a node will.
The hints that make a node do so go into the pack.
"""

import collections
import itertools
from typing import Any, NamedTuple

from torchext.errors import BuildError
from torchext.keys.sizes import Hint, Signature, varying
from torchext.lookup.other_ranks import OtherRanks
from torchext.processes import ask, send

_MOST_OF_THEIR_OWN = 16  # ranks, with sizes that no dynamic graph serves


class Meeting(NamedTuple):
    """A rank has traced a graph. Answered with the hints that it should try first."""

    signature: Signature


class Keeping(NamedTuple):
    """It goes on to compile that graph. Answered with the signatures whose hints the pack now needs."""

    signature: Signature


class Widened(NamedTuple):
    """A rank has given a graph up for a more dynamic one."""


class Lengths:
    """What the ranks of one profile have compiled for."""

    def __init__(self, *, any_size: bool, is_bounded: bool) -> None:
        self._any_size, self._is_bounded = any_size, is_bounded
        self._kept: dict[object, list[tuple[int, Signature]]] = collections.defaultdict(list)
        self._unsaved: list[Signature] = []
        self.differ_in: str | None = None  # the function that first showed it

    def hints_for(self, rank: int, ours: Signature) -> list[Hint]:
        others = self._of_others(rank, ours)
        if any(theirs.hint == ours.hint for _, theirs in others):
            return []
        hints = [theirs.hint for _, theirs in others]
        # Two ranks may well differ for good, where a model does not divide evenly.
        if self._any_size and len({other for other, _ in others}) > 1:
            hints.append(_joined([ours.hint, *hints]))
        return [hint for hint in hints if varying(hint)]

    def keep(self, rank: int, ours: Signature) -> list[Signature]:
        others = [theirs for _, theirs in self._of_others(rank, ours)]
        examples = [theirs.example for theirs in others if theirs.hint == ours.hint]
        if examples and ours.example not in examples and any(theirs.hint != ours.hint for theirs in others):
            self.differ_in = self.differ_in or ours.function
        if not examples:
            self._unsaved += [ours] if varying(ours.hint) else []
        self._kept[ours.family].append((rank, ours))
        self._check_growth(ours)
        if not self.differ_in:
            return []
        needed, self._unsaved = self._unsaved, []
        return needed

    def _of_others(self, rank: int, ours: Signature) -> list[tuple[int, Signature]]:
        return [(other, theirs) for other, theirs in self._kept[ours.family] if other != rank]

    def _check_growth(self, ours: Signature) -> None:
        firsts = {str(each.hint): rank for rank, each in reversed(self._kept[ours.family])}
        if self._is_bounded and len({*firsts.values()}) > _MOST_OF_THEIR_OWN:
            cure = "leave `dynamic=False` out of torch.compile" if self._any_size else "add --any-size"
            raise BuildError(
                f"each rank compiles {ours.function} for sizes of its own",
                hint=f"{cure}, so that one graph serves them all. Or pass --ranks all, for a graph each",
            )


class _Asking(OtherRanks):
    def hints_for(self, signature: Signature) -> Any:
        return ask(Meeting(signature))

    def keep(self, signature: Signature) -> Any:
        return ask(Keeping(signature))

    def tell_of_widening(self) -> None:
        send(Widened())


def compare_with_other_ranks() -> None:
    """In a process of the command."""
    OtherRanks.current = _Asking()


def _joined(hints: list[Hint]) -> Hint:
    """Whatever differs between them varies."""

    def join(name: str, part: int) -> list[int | None]:
        columns = itertools.zip_longest(*(hint[name][part] if name in hint else [] for hint in hints))
        return [column[0] if len({*column}) == 1 else None for column in columns]

    return {name: [join(name, 0), join(name, 1)] for hint in hints for name in hint}
