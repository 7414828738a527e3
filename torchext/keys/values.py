"""Texts for plain values and for code, equal in any process. Released keys hold them, so none may change.

`compiler.fingerprint` builds a kernel's functions on these, `graphs.description` adds torch's objects to
that, and `frames.prints` outlines the objects that Dynamo guards.
"""

import hashlib
import json
import struct
import types
from collections.abc import Callable
from typing import Any

_CODE = (
    *("code", "exceptiontable", "names", "varnames", "freevars", "cellvars", "flags"),
    *("argcount", "posonlyargcount", "kwonlyargcount"),
)
_LONGEST_SHOWN = 100


class Opaque(Exception):
    """A value that no text can stand for. What reads it falls to a later form."""

    def __init__(self, what: str, *, may_ask_the_gpu: bool = False) -> None:
        super().__init__(what)
        self.may_ask_the_gpu = may_ask_the_gpu


def hash_of(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def is_dtype(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def scalar_text(value: Any) -> str:
    is_nan = type(value) is float and value != value
    return f"nan({struct.pack('>d', value).hex()})" if is_nan else repr(value)


def code_text(value: Any) -> str:
    """A code object or one of its constants, without its name, file and lines."""
    if isinstance(value, types.CodeType):
        return repr([getattr(value, f"co_{name}", None) for name in _CODE]) + code_text(value.co_consts)
    if isinstance(value, tuple | frozenset):
        items = map(code_text, value)
        return f"{type(value).__name__}({', '.join(items if isinstance(value, tuple) else sorted(items))})"
    return scalar_text(value)


def plain_text(value: Any) -> str | None:
    """The text of plain data, whatever the order of its sets; None for anything else."""
    if value is None or type(value) in (bool, int, float, str) or is_dtype(value):
        return repr(value)
    if type(value) not in (list, tuple, set, frozenset, dict):
        return None
    found = [plain_text(item) for item in (value.items() if type(value) is dict else value)]
    items = [item for item in found if item is not None]
    if len(items) < len(found):
        return None
    return f"[{', '.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"


def part_text(
    value: Any, digest: Callable[[Any], str] = hash_of, spell: Callable[[Any], str | None] = plain_text
) -> str:
    """One named part of a key: as it is spelt if that is short, so that a miss can show it, or a digest."""
    text = spell(value)
    return text if text is not None and len(text) <= _LONGEST_SHOWN else "#" + digest(text or value)[:32]
