"""What a trace depends on beyond Dynamo's guards, as expressions and the texts of their values.

Dynamo takes much for fixed while a process lives: hooks, methods, what is absent, torch's answers. Between
two processes nothing is. Facts are checked once, at the look-up, and cost a later call nothing.
"""

import abc
import builtins
import functools
import inspect
import os
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from torchext.frames.prints import PLAIN, Prints, digest, has_fixed_hash, is_fixed, layers, name_of
from torchext.graphs import overlooked
from torchext.graphs.description import Description
from torchext.graphs.entry import Unstorable
from torchext.keys.withholding import WITHHELD, digest_of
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
_HISTORY = ("is_leaf", "grad_fn", "retains_grad", "_base", "_is_view")  # of a tensor, which has no guard
_IN_WORDS = {
    r"^inputs\(.*": "the memory of the graph's inputs",
    r"^source\('(.*)'\)": r"the source of \1",
    r"^operator\('(.*?)'.*": r"the operator \1",
    r"^defined\(.*": "the list of globals and builtins that it found",
    r"^getattr\(module\('(.*?)'\), '(\w+)'\)": r"G['__import_\1'].\2",
    r"^ran\('(.*?)', '(.*?)'.*": r"the result of \1.\2()",
    r"^by_name\('(.*?)', '(.*?)'\)": r"\1.\2",
}


def by_name(module: str, qualname: str) -> Any:
    """What a name leads to. For a local function, that is the function around it."""
    found = import_module(module)
    for part in qualname.partition(".<locals>")[0].split("."):
        found = inspect.getattr_static(found, part)
    return found


def expression_for(value: Any) -> str:
    """For a module, a class or a function."""
    if isinstance(value, types.ModuleType):
        if sys.modules.get(name := value.__name__) is value:
            return f"module({name!r})"
        if name.startswith("torch.ops."):
            return name
        raise Unstorable(f"it uses the module {name}, which no name leads to")
    for module, name in (
        (getattr(value, "__module__", None), value.__qualname__),
        *((each, value.__name__) for each in ("torch", "torch._C")),
    ):
        with suppress(ImportError, AttributeError):
            if by_name(str(module), name) is value:
                return f"by_name({module!r}, {name!r})"
    raise Unstorable(f"it uses {name_of(value)}, which no name leads to")


def functions_near(module: str, qualname: str, args: Sequence[Any]) -> Iterator[Any]:
    """Those that the first argument's classes or the name lead to, with all that they wrap."""
    found, name = list[Any](), qualname.rpartition(".")[2]
    for first in args[:1]:
        kinds = (*type(first).__mro__, *(first.__mro__ if issubclass(type(first), type) else ()))
        for members in map(vars, kinds):
            found += members.values() if name == "<lambda>" else [members.get(name)]
        found += torch.utils._pytree.SUPPORTED_NODES.get(type(first), ())
    with suppress(ImportError, AttributeError):
        found.append(by_name(module, qualname))
    return (inner for each in found for inner in layers(each) if type(inner) is types.FunctionType)


def _moved(keys: Any) -> str:
    """Dynamo's guards see an `OrderedDict` in the order in which it was filled."""
    if not isinstance(keys, OrderedDict) or (ours := [*OrderedDict.keys(keys)]) == [*dict.keys(keys)]:
        return ""
    positions = {key: number for number, key in enumerate(dict.keys(keys))}
    return f" in the order {[positions[key] for key in ours]}"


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


def _defined(namespace: Mapping[str, Any], *names: str) -> str:
    """For names that were no globals: those that are now, and those that are no builtins."""
    return str(
        [
            [name for name in names if name in namespace],
            [name for name in names if not hasattr(builtins, name)],
        ]
    )


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression, "<fact>", "eval")


class Facts:
    """`asked` has each name and key that the trace can have looked for, or its digest."""

    def __init__(
        self, asked: Collection[Any], local: Mapping[str, Any], module: Mapping[str, Any], prints: Prints
    ) -> None:
        self._asked, self._prints = frozenset(asked), prints
        self._digests = {each for each in asked if type(each) is str and WITHHELD.fullmatch(each)}
        self._digest_of = functools.cache(digest_of)
        self.facts: list[Fact] = []
        self.values: list[Any] = []
        self._firsts: dict[int, int] = {}
        self._names: dict[type, tuple[frozenset[Any], list[Any]]] = {}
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
            "defined": _defined,
            "ran": self._ran,
            "member": lambda members, rank: list(members)[prints.positions(members)[rank]],
        }

    def add(self, expression: str, how: str, parent: int = -1) -> int:
        """With `how` empty, it only leads to others."""
        value = self._evaluate(parent, expression)
        self.facts.append((parent, expression, how, self._prints.withheld(self._text(how, value))))
        return len(self.facts) - 1

    def is_absent(self, number: int) -> bool:
        return self.values[number] is _ABSENT

    def check(self, facts: Sequence[Fact]) -> None:
        for parent, expression, how, stored in facts:
            if (text := self._text(how, self._evaluate(parent, expression))) != stored:
                self._prints.expect(place_of(facts, len(self.values) - 1), text, stored)
        self._prints.checks += len(facts)

    def value_of(self, expression: str) -> Any:
        """One that is no fact, and has no number."""
        self._evaluate(-1, expression)
        return self.values.pop()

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

    def _ran(self, module: str, qualname: str, code: str, /, *args: Any, **kwargs: Any) -> Any:
        found = functions_near(module, qualname, args)
        function = next(each for each in found if self._prints.of_code(each.__code__) == code)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            return type(error)
        if qualname.endswith("__getattribute__"):  # the guards say how much of an ordinary attribute matters
            with suppress(AttributeError, TypeError):
                if result is object.__getattribute__(*args):
                    return NotImplemented
        return result

    def text(self, value: object) -> str:
        return str(value)

    def exact(self, value: Any) -> str:
        return self._prints.exact(value)

    def whole(self, value: Any) -> str:
        """For what no guard looks at."""
        if isinstance(value, type) or value is os.environ._data or value is sys.modules:  # type: ignore[attr-defined]
            return self.read(value)
        # A dict's values are read one by one, and its other keys may be a registry's.
        shown = [key for key in value if type(key) in KEYS] if isinstance(value, dict) else value
        return f"{self._prints.outline(shown)}#{self.read(value)}"

    def size(self, value: Any) -> str:
        return f"of length {len(value)}{_moved(value)}"

    def order(self, value: Any) -> str:
        keys = dict.keys(value) if isinstance(value, dict) else value
        return f"{self._prints.outline(list(keys))}{_moved(value)}"

    def read(self, value: Any) -> str:
        """What an object is, which of the asked names it has, and which earlier one it also is."""
        kind, prints = type(value), self._prints
        if kind in PLAIN or isinstance(value, types.ModuleType):
            return prints.outline(value if kind not in PLAIN else kind)
        if isinstance(value, type):
            registered = self._asked.intersection(map(name_of, _registered(value)))
            return f"{prints.of_class(value)} {sorted(registered)}"
        if kind is types.MethodType:
            return f"the method {prints.outline(getattr(value.__func__, '__code__', value.__func__))}"
        is_routine = kind in (types.FunctionType, types.BuiltinFunctionType)
        what = prints.outline(getattr(value, "__code__", value)) if is_routine else prints.of_class(kind)
        name, _, contents = what.partition("#")
        return f"{', '.join([name, *self._state(value)])}#{contents}"

    def _state(self, value: Any) -> Iterator[str]:
        if own := self._attributes(value):
            yield f"with {own}"
        if isinstance(value, torch.nn.Module):
            # Dynamo looks at these directly, and calls `forward` itself if there are none.
            for name, hooks in ((name, vars(value).get(name)) for name in _HOOKS):
                marks = [vars(value).get(name + mark, ()) for mark in ("_with_kwargs", "_always_called")]
                yield from (f"a hook in {name}{[int(key in each) for each in marks]}" for key in hooks or ())
                if hooks and (moved := _moved(hooks)):
                    yield name + moved
        elif isinstance(value, torch._ops.OpOverloadPacket):
            schemas = torch._C._jit_get_schemas_for_operator(value._qualified_op_name)
            yield f"with the overloads {digest(sorted(map(str, schemas)))}"
        elif isinstance(value, torch._ops.OpOverload):
            yield f"with the schema {digest(str(value._schema), sorted(map(str, value.tags)))}"
        elif isinstance(value, torch.Tensor) and not self._asked.isdisjoint(_HISTORY):
            yield f"is_leaf={value.is_leaf}, is_view={value._is_view()}, retains_grad={value.retains_grad}"
        elif isinstance(value, dict | set | frozenset | types.MappingProxyType):
            keys = filter(self._may_be_asked, dict.keys(value) if isinstance(value, dict) else value)
            yield f"holding {{{', '.join(sorted(map(self._prints.outline, keys)))}}}"
            if isinstance(value, set | frozenset) and all(map(has_fixed_hash, value)):
                yield f"in the order {digest(*value)}"  # which the sets that are made from it inherit
        number = len(self.values) - 1
        if not isinstance(value, _VALUES) and (first := self._firsts.setdefault(id(value), number)) != number:
            yield f"one object with what was read as number {first}"

    def _may_be_asked(self, key: Any) -> bool:
        if isinstance(key, type) and not is_fixed(key):  # each import adds some to the registries
            return name_of(key) in self._asked
        return type(key) not in KEYS or key in self._asked or self._is_asked_by_digest(key)

    def _is_asked_by_digest(self, key: Any) -> bool:
        return bool(self._digests) and type(key) in (str, bytes) and self._digest_of(key) in self._digests

    def _attributes(self, value: Any) -> list[str]:
        """Those of its own that were asked for, or that hide its class's."""
        if (kind := type(value)) not in self._names:
            members = [
                item for each in kind.__mro__ if not is_fixed(each) for item in unpatched(each).items()
            ]
            names = (name for name, member in members if not isinstance(member, functools.cached_property))
            slots = [member for _, member in members if type(member) is types.MemberDescriptorType]
            self._names[kind] = self._asked.union(names), slots
        wanted, slots = self._names[kind]
        own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else ()
        found = [*wanted.intersection(own).union(filter(self._is_asked_by_digest, self._digests and own))]
        for slot in slots:
            with suppress(AttributeError):
                slot.__get__(value)
                found.append(slot.__name__)
        return sorted(found)


def _registered(kind: Any) -> list[type]:
    """Its virtual subclasses, and those of the classes that extend it."""
    if not isinstance(kind, abc.ABCMeta):
        return []
    dumps = map(abc._get_dump, (kind, *type.__subclasses__(kind)))  # type: ignore[attr-defined, arg-type]
    return [found for dump in dumps for reference in dump[0] if (found := reference())]


def place_of(facts: Sequence[Fact], number: int, in_words: bool = True) -> str:
    parent, expression, *_ = facts[number]
    if parent >= 0:
        return expression.replace("(_)", place_of(facts, parent, in_words))
    for pattern, words in _IN_WORDS.items() if in_words else ():
        expression = re.sub(pattern, words, expression)
    return expression
