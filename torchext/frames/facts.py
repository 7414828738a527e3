"""What a trace depends on beyond Dynamo's guards, as expressions and the texts of their values.

Dynamo takes much for fixed while a process lives: hooks, methods, what is absent, torch's answers. Between
two processes nothing is. Facts are checked once, at the look-up, and cost a later call nothing.
"""

import builtins
import functools
import inspect
import re
import types
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from torchext.frames.prints import PLAIN, Prints, digest, is_fixed, name_of
from torchext.graphs import overlooked
from torchext.graphs.description import Description
from torchext.needs import private
from torchext.patching import unpatched
from torchext.targets.installed import file_digest

# The number of an earlier fact, whose value is `_`, or -1; an expression; one of `Facts`' methods; its text.
Fact = tuple[int, str, str, str]
_VALUES = (
    tuple,
    frozenset,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MappingProxyType,
    torch.device,
)
_ABSENT = object()
KEYS = (str, bytes, int)  # a key of these types matters only if the trace can have looked for it
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_IN_WORDS = {
    r"^inputs\(.*": "the memory of the graph's inputs",
    r"^source\('(.*)'\)": r"the source of \1",
    r"^operator\('(.*?)'.*": r"the operator \1",
    r"^vars\(module\('(.*)'\)\)": r"\1",
    r"^(?:getattr\(module|by_name)\('(.*?)'\)?, '(.*?)'\)": r"\1.\2",
}


def by_name(module: str, qualname: str) -> Any:
    """What a name leads to. For a local function, that is the function around it."""
    found = import_module(module)
    for part in qualname.partition(".<locals>")[0].split("."):
        found = inspect.getattr_static(found, part)
    return found


def _source(module: str) -> str:
    version = vars(import_module(module.partition(".")[0])).get("__version__")
    contents = file_digest(inspect.getfile(import_module(module))).hex()
    return f"{version if isinstance(version, str) else 'a file'}#{contents}"


def _operator(name: str, transforms: Sequence[str]) -> str:
    operator = functools.reduce(getattr, name.split("."), torch.ops)
    description = Description(transforms)
    return f"Python#{digest(description.describe((operator, description.traced_python(operator))))}"


def _inputs(operations: Sequence[str], *inputs: Any) -> str:
    found = overlooked.of_inputs(inputs, range(len(inputs)), operations)
    return "; ".join(f"{name} {value}" for name, value in found.items() if value) or "ordinary"


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "<fact>", "eval")


class Facts:
    """`asked` has each name and key that the trace can have looked for."""

    def __init__(
        self, asked: Collection[Any], local: Mapping[str, Any], module: Mapping[str, Any], prints: Prints
    ) -> None:
        self._asked, self._prints = frozenset(asked), prints
        self.facts: list[Fact] = []
        self.values: list[Any] = []
        self._firsts: dict[int, int] = {}
        self._shadowed: dict[type, frozenset[Any]] = {}
        self._scope = {
            **private("_dynamo.guards")._get_closure_vars(),
            "L": local,
            "G": module,
            "V": self.values,
            "module": import_module,
            "by_name": by_name,
            "source": _source,
            "operator": _operator,
            "inputs": _inputs,
        }

    def add(self, expression: str, how: str, parent: int = -1) -> int:
        """With `how` empty, it only leads to others."""
        value = self._evaluate(parent, expression)
        self.facts.append((parent, expression, how, self._text(how, value)))
        return len(self.facts) - 1

    def is_absent(self, number: int) -> bool:
        return self.values[number] is _ABSENT

    def check(self, facts: Sequence[Fact]) -> None:
        for parent, expression, how, stored in facts:
            if (text := self._text(how, self._evaluate(parent, expression))) != stored:
                self._prints.expect(place_of(facts, len(self.values) - 1), text, stored)
        self._prints.checks += len(facts)

    def _evaluate(self, parent: int, expression: str) -> Any:
        self._scope["_"] = self.values[parent] if parent >= 0 else None
        try:
            value = eval(_compiled(expression), self._scope)
        except Exception:
            value = _ABSENT
        self.values.append(value)
        return value

    def _text(self, how: str, value: Any) -> str:
        return how and ("missing" if value is _ABSENT else str(getattr(self, how)(value)))

    def text(self, value: str) -> str:
        return value

    def exact(self, value: Any) -> str:
        return self._prints.exact(value)

    def whole(self, value: Any) -> str:
        """For what no guard looks at."""
        if isinstance(value, type):
            return self._prints.of_class(value)
        return (
            self.read(value)
            if isinstance(value, dict)
            else f"{self._prints.outline(value)}#{self.read(value)}"
        )

    def size(self, value: Any) -> str:
        return f"of length {len(value)}"

    def shadows(self, names: Mapping[str, Any]) -> str:
        hidden = self._asked & names.keys() & vars(builtins).keys()
        return f"hiding the builtins {sorted(name for name in hidden if name[0] != '_')}"

    def read(self, value: Any) -> str:
        """What an object is, which of the asked names it has, and which earlier one it also is."""
        kind, prints = type(value), self._prints
        if kind in PLAIN or isinstance(value, types.ModuleType):
            return prints.outline(value if kind not in PLAIN else kind)
        if isinstance(value, type):
            return prints.of_class(value)
        if kind is types.MethodType:
            return f"the method {prints.outline(getattr(value.__func__, '__code__', value.__func__))}"
        what = prints.outline(value.__code__) if kind is types.FunctionType else prints.of_class(kind)
        if kind is types.BuiltinFunctionType:
            what = prints.outline(value)
        name, _, contents = what.partition("#")
        if own := self._attributes(value):
            name += f" with {own}"
        # Dynamo looks at these directly, and calls `forward` itself if there are none.
        if isinstance(value, torch.nn.Module) and (
            hooks := {n: len(d) for n in _HOOKS if (d := vars(value).get(n))}
        ):
            name += f" with {hooks}"
        if isinstance(value, dict | set | frozenset | types.MappingProxyType):
            keys = dict.keys(value) if isinstance(value, dict) else value
            asked = filter(self._may_be_asked, keys)
            name += f" holding {{{', '.join(sorted(map(prints.outline, asked)))}}}"
        number = len(self.values) - 1
        if not isinstance(value, _VALUES) and (first := self._firsts.setdefault(id(value), number)) != number:
            name += f", one object with what was read as number {first}"
        return f"{name}#{contents}"

    def _may_be_asked(self, key: Any) -> bool:
        if isinstance(key, type) and not is_fixed(key):  # each import adds some to the registries
            return name_of(key) in self._asked
        return type(key) not in KEYS or key in self._asked

    def _attributes(self, value: Any) -> list[str]:
        kind = type(value)
        if not kind.__dictoffset__:
            return []
        if kind not in self._shadowed:
            members = (
                item for each in kind.__mro__ if not is_fixed(each) for item in unpatched(each).items()
            )
            names = (name for name, member in members if not isinstance(member, functools.cached_property))
            self._shadowed[kind] = self._asked.union(names)
        return sorted(self._shadowed[kind].intersection(object.__getattribute__(value, "__dict__")))


def place_of(facts: Sequence[Fact], number: int) -> str:
    parent, expression, *_ = facts[number]
    if parent >= 0:
        return expression.replace("(_)", place_of(facts, parent))
    for pattern, words in _IN_WORDS.items():
        expression = re.sub(pattern, words, expression)
    return expression
