"""How a stored frame differs from a fresh trace of the same call. The gate asks."""

import dis
import json
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from torchext.frames.pickling import CurrentIndex
from torchext.frames.prints import Prints
from torchext.keys.key import Key

_JUMPS, _VARIABLES = {*dis.hasjrel, *dis.hasjabs}, {*dis.haslocal, *dis.hasfree}


class Output(NamedTuple):
    code: types.CodeType
    installed: Mapping[str, tuple[Any, ...]]  # the globals that Dynamo added
    sizes: Sequence[tuple[Any, str, Any]]


def difference(stored: Output, fresh: Output, prints: Prints) -> str | None:
    if _dynamic(stored) != _dynamic(fresh):  # that follows from earlier calls, and either trace is right
        return None
    for was, now in zip_longest(*(_neutral(each, prints) for each in (stored, fresh)), fillvalue="nothing"):
        if was != now:
            return f"its stored frame has {was.partition('#')[0]} where a trace has {now.partition('#')[0]}"
    for old, new in zip(_graphs(stored), _graphs(fresh), strict=False):
        if new and old != new:  # the gate has no whole entry for a piece of DDP's
            return "its stored frame calls another graph than a trace gives"
    return None


def _dynamic(output: Output) -> set[tuple[str, str]]:
    entries = ((name, re.sub(r"\d+", "", repr(entry))) for _, name, entry in output.sizes)
    return {each for each in entries if "dynamic" in each[1].lower()}


def _graphs(output: Output) -> Iterator[str | None]:
    for what, *args in (output.installed.get(name, ("",)) for name in output.code.co_names):
        for piece in args[0] if what == "graph" else ():
            yield piece and Key.from_json(json.loads(piece[0])).digest


def _neutral(output: Output, prints: Prints) -> list[str]:
    """Its instructions, without the names that come from Dynamo's counters."""

    def lines(code: types.CodeType) -> Iterator[str]:
        for each in dis.get_instructions(code):
            value = int(each.argval) if type(each.argval) is CurrentIndex else each.argval
            if type(value) is types.CodeType:
                yield from lines(value)
            elif each.opcode in _JUMPS:
                yield each.opname
            elif each.opcode in _VARIABLES:
                yield f"{each.opname} {re.sub(r'_[0-9]+', '', str(value))}"
            elif type(value) is str and value in output.installed:
                yield f"{each.opname} the {output.installed[value][0]}"
            elif type(value) is dict and "__name__" in value:
                yield f"{each.opname} the globals of {value['__name__']}"
            elif each.opname != "EXTENDED_ARG":
                yield f"{each.opname} {prints.outline(value)}"

    found = list(lines(output.code))
    # A set's members are loaded in any order.
    return sorted(found) if any(re.match("BUILD_SET|LOAD_.*'frozenset'", each) for each in found) else found
