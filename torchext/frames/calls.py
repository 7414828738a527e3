"""The program's Python that Dynamo runs instead of tracing, such as an enum's `_missing_` or a `__repr__`.

No guard covers what that reads. So each call becomes a fact: a look-up makes it again, as a trace would.
"""

import abc
import enum
import inspect
import types
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchext.frames.facts import Facts, expression_for, functions_near
from torchext.frames.order import callers
from torchext.frames.prints import CACHED, PLAIN, Prints, layers, name_of
from torchext.graphs.entry import Unstorable
from torchext.observation import is_torchs_or_pythons, package_of

_LITERALS = (type(None), bool, int, float, str, bytes, torch.dtype)
_TEXTS = ("__repr__", "__str__", "__format__")
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Call(NamedTuple):
    code: types.CodeType
    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cells: list[Any]
    has_source: bool  # its result has one, so guards and facts say what was read of it

    @property
    def name(self) -> str:
        return str(getattr(self.code, "co_qualname", self.code.co_name))

    def function(self) -> Any:
        """The one that a look-up will find, if that is the one that ran."""
        found = functions_near(self.module, self.name, self.args)
        function = next((each for each in found if each.__code__ == self.code), None)
        if function and not self.code.co_flags & _RESUMED:
            cells = [each.cell_contents for each in function.__closure__ or ()]
            if [*map(id, cells)] == [*map(id, self.cells)]:
                return function
        raise Unstorable("no name leads to it")


class Calls:
    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._operations: dict[Any, str] = {}  # each node that ran some on fake tensors, and what that was
        self._places: dict[int, str] = {}
        self.strings: set[Any] = set()  # among the arguments
        self._defaults: set[int] = set()  # of the functions' parameters
        self._kinds: set[type] = set()
        self._hits: dict[Any, int] = {}

    def watch(self, kind: type) -> None:
        """A cache can answer for one of its methods, and then no Python runs."""
        if kind in self._kinds:
            return
        self._kinds.add(kind)
        for owner in (*kind.__mro__, *inspect.getmro(type(kind))):
            for name, member in (
                () if is_torchs_or_pythons(owner.__module__.partition(".")[0]) else vars(owner).items()
            ):
                if name == "__subclasshook__" and isinstance(kind, abc.ABCMeta):
                    kind._abc_caches_clear()  # type: ignore[attr-defined]
                for each in layers(member):
                    if type(each) is CACHED:
                        self._hits.setdefault(each, each.cache_info().hits)

    def note(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        for each in callers(frame.f_back):
            name, package = each.f_code.co_name, package_of(each.f_globals)
            if name == "run_node" and package == "torch":
                self._operations.setdefault(each.f_locals["node"], f"{module}.{code.co_name}")
                return
            # An import, an expression that a guard repeats, a search for a file, or a part of another call.
            if name in ("<module>", "_find_and_load", "getmodule") or not is_torchs_or_pythons(package):
                return
        names, rest, options, local = inspect.getargvalues(frame)
        args = (*map(local.get, names[: code.co_argcount]), *local.get(rest or "", ()))
        kwargs = {name: local.get(name) for name in names[code.co_argcount :]} | local.get(options or "", {})
        key = (code, *(each if type(each) is str else id(each) for each in (*args, *kwargs.values())))
        self._calls.setdefault(
            key,
            _Call(code, str(module), args, kwargs, [*map(local.get, code.co_freevars)], _is_by_super(frame)),
        )

    def add_to(
        self, facts: Facts, prints: Prints, strings: Collection[Any], targets: Collection[Any]
    ) -> None:
        """The trace met `strings`. Its graphs call `targets`, and their entries answer for what those run."""
        for function, hits in self._hits.items():
            if function.cache_info().hits != hits:
                raise Unstorable(f"Dynamo takes a result from the cache of {name_of(function)}()")
        for node, name in self._operations.items():
            if node.target not in targets:
                raise Unstorable(f"Dynamo runs {name}() for an operation that is in no graph")
        self._places = {id(each): f"V[{number}]" for number, each in enumerate(facts.values)}
        for call in self._calls.values():
            try:
                if call.code.co_name not in _TEXTS or _is_used(call, strings):
                    self._add(call, facts, prints)
            except Unstorable as error:
                what = f"Dynamo runs {call.module}.{call.name}() instead of tracing it"
                raise Unstorable(f"{what}, and that cannot be checked: {error}") from None

    def _add(self, call: _Call, facts: Facts, prints: Prints) -> None:
        function = call.function()
        self._defaults.update(
            map(id, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        )
        is_new = call.code.co_name == "__init__" and id(call.args[0]) not in self._places
        texts = [
            *map(self._text, call.args[is_new:]),
            *([f"**{self._text(call.kwargs)}"] if call.kwargs else []),
        ]
        if is_new:
            expression = f"{self._text(type(call.args[0]))}({', '.join(texts)})"
        else:
            expression = (
                f"ran({call.module!r}, {call.name!r}, {prints.of_code(call.code)!r}, {', '.join(texts)})"
            )
        if facts.is_absent(number := facts.add(expression, "")):
            raise Unstorable("it cannot be called again")
        result = facts.values[number]
        has_place = call.has_source or id(result) in self._places
        is_read = has_place and type(result) not in (*PLAIN, tuple, frozenset)
        facts.add("(_)", "read" if is_read or type(result) is types.MethodType else "exact", number)
        self._places.setdefault(id(call.args[0] if is_new else result), f"V[{number}]")

    def _text(self, value: Any) -> str:
        """An expression for an argument."""
        kind = type(value)
        if kind in (str, bytes):
            self.strings.add(value)
        if kind in _LITERALS:
            return repr(value)
        if id(value) in self._places:
            return self._places[id(value)]
        if kind in (tuple, list):
            return f"{kind.__name__}([{', '.join(map(self._text, value))}])"
        if kind is dict:
            return f"{{{', '.join(f'{self._text(key)}: {self._text(each)}' for key, each in value.items())}}}"
        if issubclass(kind, enum.Enum):
            return f"{self._text(kind)}[{self._text(value._name_)}]"
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return expression_for(value)
        for owner, name in _holders(value, self._calls.values()):
            return f"vars({self._text(owner)})[{name!r}]"
        if (
            inspect.getattr_static(kind, "__new__") is object.__new__
            and id(value) not in self._defaults
            and kind.__dictoffset__
            and not object.__getattribute__(value, "__dict__")
        ):
            return f"object.__new__({self._text(kind)})"  # Dynamo's stand-in for one that the trace makes
        raise Unstorable(f"it is given a {name_of(kind)} that only the trace has")


def _is_by_super(frame: types.FrameType) -> bool:
    """Whether Dynamo runs it for `super().__getattribute__` of an object that has a source."""
    local = frame.f_back.f_locals if frame.f_back and frame.f_back.f_code.co_name == "call_method" else {}
    return local.get("inner_fn") is object.__getattribute__ and bool(local["self"].objvar.source)


def _is_used(call: _Call, strings: Collection[Any]) -> bool:
    """Most texts are for Dynamo's own messages."""
    with suppress(Exception):
        text = getattr(type(call.args[0]), call.code.co_name)(*call.args)
        return any(type(each) is str and text in each for each in strings)
    return True


def _holders(value: Any, calls: Collection[_Call]) -> Iterator[tuple[type, str]]:
    """The classes of which it is a member, as a descriptor is."""
    for each in (each for call in calls for each in call.args):
        for owner in (each if issubclass(type(each), type) else type(each)).__mro__:
            yield from ((owner, name) for name, member in vars(owner).items() if member is value)
