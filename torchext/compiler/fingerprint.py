"""An exact description of a kernel's Python: its source, its callees, and every value that they can read.

Triton's own hash misses values reached through a module (`cfg.SCALE`) and holds line numbers. Only the kinds
of value that are listed here are described, from the objects in memory. Any other is `Opaque`.
"""

import builtins
import enum
import inspect
import sys
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton import knobs
from triton.runtime import driver
from triton.runtime.jit import JITCallable

from torchext.compiler.library_names import UNBOUNDED, digest, is_library_class, library_name
from torchext.compiler.references import References, references_in_code, references_in_source
from torchext.keys.values import Opaque, code_text, is_dtype, scalar_text

_ABSENT = object()
_SCALARS = {type(None), bool, int, float, str, bytes, range, types.EllipsisType}
_MAX_VALUES = 20_000
_LANGUAGES = ("triton.language", "triton.experimental.gluon.language")
_GENERATORS = ("collections", "enum", "namedtuple", "typing")


class Fingerprint:
    """Describes one compile's values as text that is equal, in any process, only if they compile alike."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        self._twins = Counter[str]()
        self._symbols: set[str] = set()
        self.strings: set[Any] = set()  # among the values
        self._budget = _MAX_VALUES
        self._read: set[str] = set()  # attributes that the code reads, we do not know of what
        self._left_out: set[str] = set()  # attributes of functions and classes that are in no description

    def describe(self, value: Any) -> str:
        try:
            text = self._describe(_unwrapped(value))
        except Opaque:
            raise
        except Exception as error:  # a property, an empty cell or the depth; Triton may never go there
            raise Opaque(f"a value that raises {type(error).__name__}") from error
        if unknown := [n for n in self._read if n in self._left_out or (n[:2] == "__" and n != "__name__")]:
            raise Opaque(f"the attribute {min(unknown)}")
        return text

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in (str, bytes):
            self.strings.add(value)
        if kind in _SCALARS:
            return scalar_text(value)
        if name := library_name(value):
            return name
        self._budget -= 1
        if self._budget < 0:
            raise Opaque("too many values to list")
        if kind is tl.constexpr:
            return f"constexpr({self._describe(value.value)})"
        if kind is tuple:
            return f"tuple({', '.join(map(self._describe, value))})"
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, f"<cycle {len(self._seen)}>")
            text = self._compound(value, kind)
            if callable(value) or kind in (list, dict):  # `==` or `is` tells one from its twin
                self._twins[text] += 1
                text += "'" * (self._twins[text] - 1)
            self._seen[id(value)] = (value, text)
        return self._seen[id(value)][1]

    def _compound(self, value: Any, kind: type) -> str:
        if isinstance(value, JITCallable) and kind.__module__.startswith("triton.") and hasattr(value, "fn"):
            return self._jit_function(value)
        if kind is types.FunctionType:
            return self._python_function(value)
        if kind is list:
            return f"list({', '.join(map(self._describe, value))})"
        if kind is dict:
            return f"{{{', '.join(f'{self._describe(k)}: {self._describe(v)}' for k, v in value.items())}}}"
        if is_dtype(value):
            return str(value)
        if kind.__module__.startswith("triton._C") and hasattr(kind, "__members__"):  # tl.PropagateNan
            return f"{kind.__name__}.{value.name}={self._describe(value.value)}"
        if kind is types.SimpleNamespace or (
            kind.__module__.startswith(_LANGUAGES) and is_library_class(kind)
        ):
            return self._describe(kind) + self._describe(vars(value))  # a type, or one of Gluon's layouts
        if isinstance(value, enum.Enum):
            self._left_out.update(vars(value))
            return f"{self._describe(kind)}.{value.name}={self._describe(value.value)}"
        if isinstance(value, tuple):
            self._left_out.update(getattr(value, "__dict__", ()))
            return f"{self._describe(kind)}({', '.join(map(self._describe, value))})"
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            raise Opaque(f"the whole of module {value.__name__}", may_ask_the_gpu=True)
        raise Opaque(
            f"a {kind.__qualname__}", may_ask_the_gpu=callable(value) or _is_installed(kind.__module__)
        )

    def _class(self, kind: Any) -> str:
        """An enum or a named tuple to which nobody has added behaviour."""
        names = getattr(kind, "__members__", None) or getattr(kind, "_fields", ())
        contents: tuple[Any, ...]
        if type(kind) is enum.EnumMeta:
            contents = tuple((name, each.value) for name, each in dict[str, Any](names).items())
        elif type(kind) is type and issubclass(kind, tuple) and names:
            contents = (names, kind.__new__.__defaults__)
        else:
            raise Opaque(f"the class {kind.__qualname__}", may_ask_the_gpu=_is_installed(kind.__module__))
        bases = tuple(filter(is_library_class, kind.__mro__))
        for base in (each for each in kind.__mro__ if each not in bases):
            for name, member in vars(base).items():
                if not _is_generated(member, name in names):
                    raise Opaque(f"{kind.__qualname__}.{name}")
            self._left_out.update(vars(base).keys() - names)
        return f"{kind.__name__}:{digest(self._describe((bases, contents)))}"

    def _jit_function(self, function: Any) -> str:
        self._left_out.update(vars(function).keys() - {"__name__"})
        if not hasattr(function, "params"):
            return f"{type(function).__name__} {self._describe(function.fn)}"
        if (symbol := f"{function.__module__}.{function.__qualname__}") in self._symbols:
            raise Opaque(f"two functions named {symbol}")  # Triton may take one for the other
        self._symbols.add(symbol)
        traits = f"{type(function).__name__} noinline={bool(function.noinline)}"
        given = tuple(each.default for each in function.params if each.default is not inspect.Parameter.empty)
        defaults = f"{self._describe(given or None)}None"  # as released keys spell no named defaults
        reads = self._reads(function.fn, references_in_source(function.src), as_python=False)
        return f"{function.__name__}:{digest(function.src, traits, defaults, *reads)}"

    def _python_function(self, function: Any) -> str:
        is_builtin = bool(getattr(function, "__triton_builtin__", False))
        references = references_in_code(function.__code__)
        if references.imports:
            raise Opaque(f"what {function.__name__} imports", may_ask_the_gpu=True)
        home = function.__globals__.get("__name__", "")
        if _is_installed(home) and not is_builtin and not home.endswith(".triton_helpers"):  # Inductor's
            raise Opaque(f"{home}.{function.__name__}()", may_ask_the_gpu=True)
        self._left_out.update(vars(function))
        defaults = self._describe((is_builtin, function.__defaults__, function.__kwdefaults__))
        reads = self._reads(function, references, as_python=True)
        return f"{function.__name__}:{digest(code_text(function.__code__), defaults, *reads)}"

    def _reads(self, function: Any, references: References, *, as_python: bool) -> Iterator[str]:
        self._read |= references.attributes
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, attributes in references.chains:
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name, _ABSENT)
            is_local = name in references.assigned
            if value is _ABSENT and name in UNBOUNDED and not is_local:
                raise Opaque(f"what {name}() finds", may_ask_the_gpu=as_python)
            if value is _ABSENT and as_python:
                value = function.__builtins__.get(name, _ABSENT)
            if is_local or value is _ABSENT:
                self._read.update(attributes)
            if value is _ABSENT:
                continue
            if (is_allowed := as_python or _is_allowed(name, value)) or not is_local:
                followed, value = _follow(value, attributes)
                self._read.update(attributes[followed:])
                text = self._describe(value if as_python else _unwrapped(value))
                yield f"{'.'.join([name, *attributes[:followed]])}={'' if is_allowed else 'refused '}{text}"


def _follow(value: Any, attributes: tuple[str, ...]) -> tuple[int, Any]:
    """How far `value.a.b` leads, and to what. A method can read all of its object, so it stops before one."""
    for followed, attribute in enumerate(attributes):
        if isinstance(value, types.ModuleType):
            value = getattr(value, attribute, "<absent>")
            continue
        owner = value if attribute in ("value", "type") else _unwrapped(value)
        if owner is driver or isinstance(owner, tl.core.base_value):
            return followed, value
        inner = getattr(owner, attribute, _ABSENT)
        if inner is _ABSENT or hasattr(inner, "__self__"):
            return followed, value
        value = inner
    return len(attributes), value


def _unwrapped(value: Any) -> Any:
    """Triton treats a constexpr as its value, but for a tuple, which it would turn into one of its own."""
    return value.value if type(value) is tl.constexpr and not isinstance(value.value, tuple) else value


def _is_allowed(name: str, value: Any) -> bool:
    """Whether a kernel may read this global. It does so where its own local of that name is not set yet."""
    return (
        isinstance(value, tl.constexpr | tl.dtype | JITCallable | types.ModuleType | type | None)
        or hasattr(value, "__triton_builtin__")
        or str(getattr(value, "__module__", "")).startswith(_LANGUAGES)
        or hasattr(builtins, name)
        or bool(knobs.compilation.allow_non_constexpr_globals)
    )


def _is_installed(module: str) -> bool:
    return (package := module.partition(".")[0]) in ("torch", "triton") or package in sys.stdlib_module_names


def _is_generated(member: Any, is_field: bool) -> bool:
    """Whether a class's member is data, or what `namedtuple` and `Enum` make."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType):
        return function.__globals__["__name__"].partition("_")[0] in _GENERATORS
    if isinstance(function, type):
        return is_library_class(function)
    if type(function).__module__ in ("collections", "_collections", "enum"):
        return is_field
    is_native = inspect.isbuiltin(function) or hasattr(function, "__objclass__")
    return is_native or not (callable(function) or hasattr(function, "__get__"))
