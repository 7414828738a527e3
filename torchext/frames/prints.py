"""Texts that stand for Python objects in any process: no path, line, address or index of the current GPU.

They are part of a stored frame's format. Another text for the same object makes every such frame miss.
"""

import collections
import contextvars
import enum
import functools
import hashlib
import logging
import re
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchext.graphs.description import Description
from torchext.graphs.entry import Unstorable
from torchext.keys.differences import Change, first_few
from torchext.keys.values import code_text, scalar_text
from torchext.keys.withholding import TORCHS, Words, digested
from torchext.patching import unpatched

PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern}
    | {torch.dtype, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo}
)
_NATIVE = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
)
CACHED = type(functools.cache(int))
# What Python and Dynamo write into a class as it is used.
_NOTES = re.compile(r"__(doc|slotnames|annot\w+|firstlineno|dict|weakref)__|_abc_impl|___needs_generation\w+")
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_DEPTH = 6
_NAMED = re.compile(r"(the \w*(?:Logger|ContextVar)) .*")
_codes: dict[int, tuple[types.CodeType, str]] = {}


class Stale(Exception):
    """What has changed since the frame was stored."""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def nested(codes: Iterable[types.CodeType]) -> Iterator[types.CodeType]:
    for code in codes:
        yield code
        yield from nested(each for each in code.co_consts if type(each) is types.CodeType)


def name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', None)}.{value.__qualname__}"


def is_fixed(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE)


def has_fixed_hash(value: Any) -> bool:
    """Whether it is the same in each process."""
    return all(map(has_fixed_hash, value)) if type(value) is tuple else type(value) in (bool, int, float)


class Prints:
    """One serves one look-up, since a class can change before the next."""

    def __init__(self, device: int | None) -> None:
        self._gpu = None if device is None else torch.device("cuda", device)
        self.classes: dict[type, str] = {}
        self.codes: dict[int, types.CodeType] = {}  # all that a text has covered
        self.checks = 0  # that have passed
        self.words = TORCHS  # those that a miss may show
        self.stored_marks: Sequence[int] = ()  # of the frame that is being checked
        self._owners: list[tuple[str, dict[str, str]]] = []
        self._bare: set[str] = set()  # texts that have a string without its quotes
        self._positions: dict[int, tuple[Any, list[int]]] = {}

    def positions(self, members: Any) -> list[int]:
        """Of a set's members here, in an order that they have in any process."""
        if id(members) not in self._positions:
            texts = ["" if has_fixed_hash(each) else self.outline(each) for each in members]
            self._positions[id(members)] = members, sorted(range(len(texts)), key=texts.__getitem__)
        return self._positions[id(members)][1]

    def expect(self, place: str, here: object, stored: object) -> None:
        if here != stored and not (
            type(here) is str and digested(self._quoted(here)) == digested(str(stored))
        ):
            place = re.sub(
                r"\._(modules|parameters|buffers)|G\['__import_([\w.]+)'\]", r"\2", self.words.shown(place)
            )
            name, was = (
                _NAMED.sub(r"\1", self.words.shown(str(each)).partition("#")[0]) for each in (here, stored)
            )
            place = place.replace("_dot_", ".")
            if name != was:
                raise Stale(Change(place, name[:200], was[:200]))
            members = first_few(self._changed_members())
            raise Stale(f"{place} ({name}) has changed{members and ': '}{members}")
        self.checks += 1

    def marks(self) -> list[int]:
        """One for each member of what was described, so that a later miss can name the one that differs."""
        return sorted(
            {
                _mark(owner, *each)
                for owner, members in self._owners
                for each in (*members.items(), [*members])
            }
        )

    def _changed_members(self) -> Iterator[str]:
        stored, in_code = set(self.stored_marks), Words(self.codes.values())
        for owner, members in self._owners if stored else ():
            changed = [name for name, text in members.items() if _mark(owner, name, text) not in stored]
            for name in changed:
                yield f"{owner}.{name if name in self.words or name in in_code else '<text>'} differs"
            if not changed and _mark(owner, *members) not in stored:
                yield f"{owner} has lost a member"

    def _members(self, kind: type, members: Mapping[Any, Any]) -> str:
        texts = dict(sorted((str(name), self.outline(value)) for name, value in members.items()))
        self._owners.append((kind.__qualname__, texts))
        return digest(texts)

    def withheld(self, text: str) -> str:
        """As it is stored."""
        return self.words.withhold(self._quoted(text))

    def _quoted(self, text: str) -> str:
        bare = "|".join(map(re.escape, sorted(self._bare, key=len, reverse=True)))
        return re.sub(bare, lambda found: repr(found[0]), text) if bare else text

    def exact(self, value: Any) -> str:
        """For an object that Dynamo takes as a constant, and so reads without guards."""
        kind = type(value)
        if kind in PLAIN or kind in (torch.device, object) or isinstance(value, enum.Enum | logging.Logger):
            return self.outline(value)
        if kind in (types.FunctionType, types.CodeType, CACHED, contextvars.ContextVar):
            return self.outline(value)
        if isinstance(value, type):
            return self.of_class(value)
        if isinstance(value, types.ModuleType) and value in (
            sys.modules.get(value.__name__),
            _dynamos_operator(),
        ):
            return self.outline(value)
        if kind in _NATIVE and _is_unbound(value):
            return self.outline(value)
        if kind in (tuple, list, set, frozenset, dict, slice):
            return _joined(value, map(self.exact, _items(value)))
        if (kind.__module__ in ("typing", "types") and hasattr(value, "__or__")) or hasattr(
            kind, "__members__"
        ):
            return repr(value)
        if kind.__module__.startswith(
            ("torch._ops", "torch._library.", "torch._higher_order_ops", "triton.")
        ):
            return self._operator(value)
        is_python = all(
            each is object or not (is_fixed(each) or vars(each).get("__slots__")) for each in kind.__mro__
        )
        if is_python and hasattr(value, "__dict__") and _is_data(vars(value)):
            return f"{self.of_class(kind)} {self._members(kind, vars(value))} {digest(*vars(value))}"
        raise Unstorable(f"it depends on which {name_of(kind)} it is given")

    def outline(self, value: Any, depth: int = 0) -> str:
        """Data and code, as deep as decorators go. Any other object is known by its class's name."""
        kind = type(value)
        if kind in PLAIN:
            return scalar_text((value.pattern, value.flags) if kind is re.Pattern else value)
        if kind is types.FunctionType and depth <= _DEPTH:  # most of a class's members
            return self._function(value, depth + 1)
        if kind is torch.device:
            return "the current GPU" if value == self._gpu else repr(value)
        if kind is types.CodeType:
            return f"{value.co_name}()#{self.of_code(value)}"
        if kind in _NATIVE or isinstance(value, type):
            return name_of(value)
        if isinstance(value, types.ModuleType):
            return f"the module {value.__name__}"
        if kind is contextvars.ContextVar or isinstance(value, logging.Logger):
            self._bare.add(text := f"the {kind.__name__} {value.name}")
            return text
        if depth > _DEPTH:
            return f"a {name_of(kind)}"
        inner = functools.partial(self.outline, depth=depth + 1)
        if isinstance(value, enum.Enum):
            own = {name: each for name, each in vars(value).items() if name[0] != "_"}
            return f"{name_of(kind)}.{value.name}#{inner((value.value, own))}"
        if isinstance(value, tuple | list | set | frozenset | dict | slice):
            return _joined(value, map(inner, _items(value)))
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return str(value)
        wrapped = [inner(getattr(value, name)) for name in _wrapped_in(value)]
        return f"a {name_of(kind)}" + (f"#{digest(*wrapped)}" if wrapped else "")

    def _function(self, function: types.FunctionType, depth: int) -> str:
        code, text = function.__code__, self.of_code(function.__code__)
        if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
            cells = [each.cell_contents for each in function.__closure__ or () if each != types.CellType()]
            parts = (*cells, function.__defaults__, function.__kwdefaults__)
            text = digest(text, *(self.outline(each, depth) for each in parts))
        return f"{function.__globals__.get('__name__')}.{code.co_name}()#{text}"

    def of_code(self, code: types.CodeType) -> str:
        self.codes[id(code)] = code
        if id(code) not in _codes:
            _codes[id(code)] = code, digest([each.co_name for each in nested([code])], code_text(code))
        return _codes[id(code)][1]

    def of_class(self, kind: type) -> str:
        if (text := self.classes.get(kind)) is None:
            if kind.__module__.startswith("torchext.gpu"):
                raise Unstorable(f"it uses a {kind.__name__}, which the virtual GPU only imitates")
            parts = [] if is_fixed(kind) else self._body(kind)
            text = self.classes[kind] = f"{name_of(kind)}#{digest(*parts)}"
        return text

    def _body(self, kind: type) -> list[str]:
        members = {name: value for name, value in unpatched(kind).items() if not _NOTES.fullmatch(str(name))}
        parts = [self._members(kind, members)]
        if node := torch.utils._pytree.SUPPORTED_NODES.get(kind):
            parts.append(self.outline(node))
        return [*parts, *map(self.of_class, (*kind.__bases__, type(kind)))]

    def _operator(self, value: Any) -> str:
        """The Python behind a custom operator is checked with the graph that calls it."""
        if type(value).__module__.startswith("triton."):
            return f"a {type(value).__name__}#{digest(Description().describe(value))}"
        return f"the operator {getattr(value, '_opoverload', value)}"


def _dynamos_operator() -> Any:
    """Its own copy of Python's `operator`, where it has one."""
    return getattr(sys.modules.get("torch._dynamo.polyfills.operator"), "py_operator", None)


def _mark(*parts: str) -> int:
    return zlib.crc32(ascii(parts).encode())


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, collections.OrderedDict):  # which may have been moved about
        return collections.OrderedDict.items(value)
    return dict.items(value) if isinstance(value, dict) else value


def _joined(container: Any, texts: Iterable[str]) -> str:
    items = sorted(texts) if isinstance(container, set | frozenset) else texts
    return f"{type(container).__name__}({', '.join(items)})"


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, tuple | list | set | frozenset | dict):
        return depth < _DEPTH and all(_is_data(each, depth + 1) for each in _items(value))
    return type(value) in PLAIN or type(value) is types.FunctionType


def _is_unbound(native: Any) -> bool:
    owner = getattr(native, "__self__", None)
    kind = name_of(type(owner))
    return (
        owner is None or isinstance(owner, type | types.ModuleType) or "pybind11" in kind or "Capsule" in kind
    )


def _wrapped_in(value: Any) -> tuple[str, ...]:
    """The attributes in which a descriptor or a wrapper keeps its functions."""
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return ("__func__",)
    if isinstance(value, functools.partial | functools.partialmethod):
        return "func", "args", "keywords"
    if isinstance(value, functools.cached_property):
        return ("func",)
    if isinstance(value, property | types.DynamicClassAttribute):
        return "fget", "fset"
    return ("__wrapped__",) if type(value) is CACHED else ()


def layers(value: Any) -> Iterator[Any]:
    """It, and each function or wrapper inside it."""
    yield value
    is_decorated = type(value) is types.FunctionType and "__wrapped__" in vars(value)
    for name in ("__wrapped__",) if is_decorated else _wrapped_in(value):
        yield from layers(getattr(value, name))
