"""Functions and classes of Triton's and Python's own, which their names describe: the key has both builds."""

import hashlib
import sys
import types
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

_PURE = (
    *("builtins", "collections", "copy", "enum", "functools", "_functools", "itertools"),
    *("math", "operator", "_operator", "triton", "types", "typing"),
)
_ASK_THE_MACHINE = ("triton.runtime", "triton.testing", "triton.knobs", "triton.backends", "triton.compiler")
# These reach what no name in the code leads to, or answer differently in each process.
UNBOUNDED = {
    *("__import__", "attrgetter", "dir", "eval", "exec", "getattr", "globals", "hasattr", "methodcaller"),
    *("vars", "hash", "id", "input", "open"),
}
# `tl.load` and its like are most of what a kernel names. Each is kept here, so that its id stays its own.
_known: dict[int, tuple[Any, str]] = {}


def library_name(value: Any) -> str | None:
    if known := _known.get(id(value)):
        return known[1]
    if name := _name(value):
        _known[id(value)] = (value, name)
    return name


def is_library_class(kind: type) -> bool:
    """One that merely claims a library's module, as those made by exec() do, is not found there."""
    home = sys.modules.get(kind.__module__)
    return _is_pure(kind.__module__) and getattr(home, kind.__name__, None) is kind


def _is_pure(module: object) -> bool:
    return (
        isinstance(module, str)
        and module.partition(".")[0] in _PURE
        and not module.startswith(_ASK_THE_MACHINE)
    )


def _name(value: Any) -> str | None:
    if type(value) is tl.dtype:
        return str(value)
    if isinstance(value, JITCallable):
        name = _function_name(getattr(value, "fn", None))
        return name and f"{name}:{digest(value.src)}"
    if isinstance(value, type):
        if not is_library_class(value) or value.__name__ in UNBOUNDED:
            return None
        return (
            value.__name__ if value.__module__ == tl.core.__name__ else f"{value.__module__}.{value.__name__}"
        )
    if isinstance(value, types.BuiltinFunctionType):  # a bound one has no module
        is_pure = _is_pure(value.__module__) and value.__name__ not in UNBOUNDED
        return f"{value.__module__}.{value.__qualname__}" if is_pure else None
    return _function_name(value)


def _function_name(function: Any) -> str | None:
    """Of a function at the top of a library's module or class, under any of Triton's own decorators."""
    while isinstance(function, types.FunctionType) and _is_pure(home := function.__globals__.get("__name__")):
        if "__wrapped__" not in vars(function):
            return None if "<" in function.__qualname__ else f"{home}.{function.__qualname__}"
        function = function.__wrapped__ if str(home).startswith("triton") else None  # type: ignore[attr-defined]
    return None


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
