"""The strings from outside the code that a frame needs, such as a dict's keys.

It keeps the digest of each and where to look for it, and is given the live one when it is loaded.
"""

import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torchext.graphs.entry import Unstorable
from torchext.keys.withholding import QUOTED, Text, Words, digest_of

_PARTS = re.compile(rf"{QUOTED.pattern}|(?<=\.)\w+")
_IS_CODE = re.compile(r'^(?!\{").*(\b[LG]\[|\(_\))')  # a guard's source or test, or a fact; not JSON


class Outside:
    """`met` has each string of the trace, and `places` an expression and a value for each read."""

    def __init__(self, met: Collection[Any], words: Words, places: Iterable[tuple[str, Any]]) -> None:
        self._met, self._words, self._places = {*met}, words, places
        self._spelt = {repr(each): each for each in met}
        self._homes: dict[Text, str] = {}
        self._numbers: dict[Text, int | None] = {}
        self.needed: list[tuple[str, list[Any]]] = []  # each one's digest, and the `pieces` of its place

    def number(self, text: Text) -> int | None:
        """In `needed`, or None if it may be stored as it is. Raises `Unstorable`."""
        if text not in self._met or text in sys.modules or text in self._words:
            return None
        if text not in self._numbers:
            self._numbers[text] = None
            if home := self._home_of(text):
                self.needed.append((digest_of(text), self.pieces(home)))
                self._numbers[text] = len(self.needed) - 1
            elif not self._words.is_in_source(text):
                raise Unstorable("a string that is made from one outside its code would be written into it")
        return self._numbers[text]

    def pieces(self, code: str) -> list[Any]:
        """Its text, and for each outside string in it the number, and whether that is quoted."""
        found, end = list[Any](), 0
        for part in (_PARTS if _IS_CODE.search(code) else QUOTED).finditer(code):
            is_quoted = part[0] in self._spelt
            if (number := self.number(self._spelt.get(part[0], part[0]))) is not None:
                found += code[end : part.start()], (number, is_quoted)
                end = part.end()
        return [*found, code[end:]]

    def _home_of(self, text: Text) -> str | None:
        if not self._homes:  # a place that spells a string is longer than that string's own
            for place, value in sorted(self._places, key=lambda each: -len(each[0])):
                self._homes |= dict.fromkeys(_held_by(value), place)
        return self._homes.get(text)


def joined(pieces: Iterable[Any], live: list[Text]) -> str:
    return "".join(
        each if type(each) is str else (repr if each[1] else str)(live[each[0]]) for each in pieces
    )


def find(digest: str, holder: Any) -> Text | None:
    return next((each for each in _held_by(holder) if digest_of(each) == digest), None)


def _held_by(value: Any) -> Iterator[Text]:
    """It, its items or keys, and the names of its attributes. This runs none of the program's code."""
    found = [value]
    for kind in (dict, types.MappingProxyType, set, frozenset, tuple, list):
        if issubclass(type(value), kind):
            found += kind.__iter__(value)
    with suppress(AttributeError, TypeError):
        found += object.__getattribute__(value, "__dict__")
    return (each for each in found if type(each) in (str, bytes))
