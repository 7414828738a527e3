"""A description of a kernel's Python: its source, its callees, and every value that they can read.

Triton's own hash misses values reached through a module (`cfg.SCALE`) and holds line numbers.
"""

import ast
import functools
import hashlib
import inspect
import os
import textwrap
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton import knobs
from triton.runtime import driver
from triton.runtime.jit import JITCallable

_ABSENT = object()
_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, types.EllipsisType}
# Calling into these gives the same answer on every machine. Triton's part is in the key as its build.
_PURE_PACKAGES = {
    *("builtins", "collections", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("math", "operator", "_operator", "_functools", "triton", "typing"),
}
_IMPURE_BUILTINS = {"open", "eval", "exec", "globals", "__import__"}
_MAX_VALUES = 20_000
_HEAP_TYPE = 1 << 9
# `tl.load` and its like are most of what a kernel names. Each is kept here, so that its id stays its own.
_library_values: dict[int, tuple[Any, str]] = {}


class Opaque(Exception):
    """The kernel reads something whose value cannot be told without running its front end."""


@dataclass(frozen=True)
class _References:
    chains: tuple[tuple[str, tuple[str, ...]], ...]  # `a.b.c` for each name that is not a parameter
    assigned: frozenset[str]
    imports: bool


@functools.lru_cache(maxsize=4096)
def _references(source: str) -> _References:
    function = ast.parse(source).body[0]
    if not isinstance(function, ast.FunctionDef):
        raise Opaque("a lambda")
    arguments = function.args
    named = [
        *arguments.posonlyargs,
        *arguments.args,
        *arguments.kwonlyargs,
        arguments.vararg,
        arguments.kwarg,
    ]
    parameters = {argument.arg for argument in named if argument}
    chains: set[tuple[str, tuple[str, ...]]] = set()
    assigned, imports = set(), False
    pending: list[ast.AST] = list(function.body)
    # Triton evaluates a callee's defaults in its module, where no parameter hides a global.
    defaults = [node for node in (*arguments.defaults, *arguments.kw_defaults) if node]
    for nodes, hidden in ((pending, parameters), (defaults, set())):
        while nodes:
            node = nodes.pop()
            attributes = []
            while isinstance(node, ast.Attribute):
                attributes.append(node.attr)
                node = node.value
            if not isinstance(node, ast.Name):
                imports |= isinstance(node, ast.Import | ast.ImportFrom)
                nodes.extend(ast.iter_child_nodes(node))  # type: ignore[arg-type]
            elif not isinstance(node.ctx, ast.Load):
                assigned.add(node.id)
                chains.add((node.id, ()))  # `X += 1` reads a global X
            elif node.id not in hidden:
                chains.add((node.id, tuple(reversed(attributes))))
    return _References(tuple(sorted(chains)), frozenset(assigned), imports)


def _is_pure_package(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _PURE_PACKAGES


def _is_library_class(kind: type) -> bool:
    # A class made by exec() without a module name calls itself a builtin.
    made_by_exec = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
    return _is_pure_package(kind.__module__) and not made_by_exec


def _library_name(value: Any) -> str | None:
    """The name of a function or type that belongs to Triton or Python, and so needs no closer look."""
    if type(value) is tl.dtype:
        return str(value)
    if isinstance(value, JITCallable) and hasattr(value, "fn") and _is_pure_package(value.__module__):
        return f"{value.__module__}.{value.__name__}:{_digest(value.src)}"
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        inner = inspect.unwrap(value)
        home = inner.__globals__.get("__name__") if hasattr(inner, "__globals__") else inner.__module__
        if _is_pure_package(home) and _is_pure_package(value.__module__):
            return f"{home}.{value.__qualname__}"
    return None


class Fingerprint:
    """Describes values as text that is equal, in any process, exactly when they compile alike."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        self._budget = _MAX_VALUES

    def describe(self, value: Any) -> str:
        if known := _library_values.get(id(value)):
            return known[1]
        self._budget -= 1
        if self._budget < 0:
            raise Opaque("too many values to list")
        if type(value) in _SCALARS:
            return repr(value)
        if name := _library_name(value):
            _library_values[id(value)] = (value, name)
            return name
        if isinstance(value, tl.constexpr):
            return self.describe(value.value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, f"<cycle {len(self._seen)}>")
            self._seen[id(value)] = (value, self._compound(value))
        return self._seen[id(value)][1]

    def _compound(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, JITCallable):
            return self._jit_function(value)
        if value is driver or value is os.environ:
            raise Opaque("Triton's driver" if value is driver else "the environment")
        if (kind.__module__, kind.__name__) == ("torch", "dtype"):
            return str(value)
        if hasattr(kind, "__members__"):  # an enum, Python's or one bound from C++ as tl.PropagateNan is
            return f"{kind.__name__}.{value.name}={self.describe(value.value)}"
        if isinstance(value, tuple | list | tl.tuple):
            return f"{self._class(kind)}({', '.join(map(self.describe, value))})"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self.describe, value)))}}}"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self.describe(k)}: {self.describe(v)}' for k, v in value.items())}}}"
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            if not _is_pure_package(value.__name__):
                raise Opaque(f"the whole of module {value.__name__}")
            return value.__name__
        if isinstance(value, types.FunctionType):
            return self._python_function(value)
        if isinstance(value, types.MethodType):
            return self.describe((value.__self__, value.__func__))
        if isinstance(value, staticmethod | classmethod | property):
            return self.describe(value.fget if isinstance(value, property) else value.__func__)
        # Only instances of plain Python classes keep all of their state in __dict__.
        is_plain = id(kind.__new__) == id(object.__new__) and not hasattr(kind, "__slots__")
        if is_plain and hasattr(value, "__dict__"):
            return self._class(kind) + self.describe(vars(value))
        raise Opaque(f"a value of type {kind.__module__}.{kind.__qualname__}")

    def _class(self, kind: type) -> str:
        if _is_library_class(kind):
            return kind.__qualname__
        if id(kind) in self._seen and self._seen[id(kind)][1] == kind.__qualname__:
            return kind.__qualname__
        self._seen[id(kind)] = (kind, kind.__qualname__)
        members = {
            name: member
            for base in reversed(kind.__mro__)
            if not _is_library_class(base)
            for name, member in vars(base).items()
            if _is_written_member(name, member)
        }
        return f"{kind.__qualname__}:{_digest(self.describe(members))}"

    def _jit_function(self, function: Any) -> str:
        if not hasattr(function, "fn"):  # a constexpr method, bound to its instance
            return self.describe((function.__self__, function.__func__))
        traits = f"{type(function).__name__} noinline={bool(getattr(function, 'noinline', False))}"
        is_constexpr_function = not hasattr(function, "params")
        return self._function(function.fn, function.src, traits, as_python=is_constexpr_function)

    def _python_function(self, function: types.FunctionType) -> str:
        if _is_pure_package(function.__globals__.get("__name__")):  # a library's wrapper of a user's code
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
            return f"{function.__code__.co_name}{self.describe(captured)}"
        return self._function(function, _source_of(function.__code__), "python", as_python=True)

    def _function(self, function: Any, source: str, traits: str, *, as_python: bool) -> str:
        defaults = self.describe(function.__defaults__) + self.describe(function.__kwdefaults__)
        reads = [f"{name}={self.describe(value)}" for name, value in _reads(function, source, as_python)]
        return f"{function.__name__}:{_digest(source, traits, defaults, *reads)}"


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=4096)
def _source_of(code: types.CodeType) -> str:
    try:
        source = textwrap.dedent(inspect.getsource(code))
        ast.parse(source)
    except (OSError, SyntaxError):
        raise Opaque(f"{code.co_name}, whose source is not at hand") from None
    return source


def _is_written_member(name: str, member: Any) -> bool:
    """Leaves out what Python, namedtuple and dataclass generate: it follows from the rest."""
    if isinstance(member, types.FunctionType):
        return not member.__code__.co_filename.startswith("<")
    generated = type(member).__name__ in ("_tuplegetter", "member_descriptor", "getset_descriptor")
    return not (generated or name.startswith("__") or name == "_abc_impl")


def _reads(function: Any, source: str, as_python: bool) -> Iterator[tuple[str, Any]]:
    references = _references(source)
    if references.imports:
        raise Opaque(f"what {function.__name__} imports")
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    scope = function.__globals__
    for first, attributes in references.chains:
        value = cells[first].cell_contents if first in cells else scope.get(first, _ABSENT)
        if value is _ABSENT:
            if as_python and first in _IMPURE_BUILTINS:
                raise Opaque(f"{first}()")
            continue
        if first in references.assigned and not as_python and not _may_show_through(value):
            continue
        if as_python and first in (*function.__code__.co_varnames, *function.__code__.co_cellvars):
            continue
        yield _follow(first, value, attributes)


def _follow(name: str, value: Any, attributes: tuple[str, ...]) -> tuple[str, Any]:
    """The value at the end of `a.b.c`. A method can read all of its object, so the chain stops before one."""
    for attribute in attributes:
        if isinstance(value, types.ModuleType):
            inner = getattr(value, attribute, None)
        else:
            owner = value.value if isinstance(value, tl.constexpr) else value
            inner = _ABSENT if owner is driver else getattr(owner, attribute, _ABSENT)
            if inner is _ABSENT or (callable(inner) and not isinstance(inner, tl.constexpr)):
                break
        name, value = f"{name}.{attribute}", inner
    return name, value


def _may_show_through(value: Any) -> bool:
    """Whether a kernel can read this global on a path where its local of the same name is unassigned."""
    allowed = (tl.constexpr, tl.dtype, JITCallable, types.ModuleType, type, tuple)
    return isinstance(value, allowed) or bool(knobs.compilation.allow_non_constexpr_globals)
