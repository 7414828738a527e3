"""Triton's hash of a kernel also notes the globals that each launch checks, and refuses some others.

A hit has no other use for that hash, which parses the source again. Most kernels have no such global.
"""

import types
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from torchext.compiler.references import references_in_source


def note_globals(src: Any) -> None:
    functions = [src.fn, *(each for each in src.constants.values() if isinstance(each, JITCallable))]
    if not isinstance(src.fn, JITCallable) or not all(_has_none(each, set()) for each in functions):
        src.hash()


def _has_none(function: Any, seen: set[int]) -> bool:
    if function.hash or id(function) in seen:
        return not function.used_global_vals
    seen.add(id(function))
    references, scope = references_in_source(function.src), function.fn.__globals__
    return (references.is_plain and not function.fn.__closure__) and all(
        _is_passed_over(scope[name], attributes, seen)
        for name, attributes in (*references.chains, *references.annotations)
        if name in scope
    )


def _is_passed_over(value: Any, attributes: tuple[str, ...], seen: set[int]) -> bool:
    if type(value) is types.ModuleType:
        if value is tl or not attributes:
            return True
        return _is_passed_over(getattr(value, attributes[0], None), attributes[1:], seen)
    if attributes:
        return False
    if isinstance(value, JITCallable):
        return _has_none(value, seen)
    return type(value) is types.FunctionType and (
        getattr(value, "__triton_builtin__", False) or value.__module__ == "triton.language.extra.libdevice"
    )
