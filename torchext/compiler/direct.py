"""A `@triton.jit` function and a written signature, as the compile that a launch would ask for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from torchext.compiler.options import backend_of
from torchext.compiler.request import ASSUMPTIONS, KernelRequest
from torchext.errors import UsageError, did_you_mean

_ATTRIBUTES = {suffix[1:]: list(attribute) for attribute, suffix in ASSUMPTIONS.items()}


def request_for(
    fn: Any,
    signature: Mapping[str, str] | Sequence[str] | str,
    constexprs: Mapping[str, Any],
    options: Mapping[str, Any],
    target: str,
) -> KernelRequest:
    function = _jit_function(fn)
    names: list[str] = function.arg_names
    _check_names(constexprs, names, f"{function.__name__} has no argument")
    defaults = {
        param.name: param.default for param in function.params if param.is_constexpr and param.has_default
    }
    constants = {**defaults, **constexprs}
    if lacking := [
        param.name for param in function.params if param.is_constexpr and param.name not in constants
    ]:
        raise UsageError(f"constexprs lacks {', '.join(lacking)}")
    given = _by_name(signature, names, constants)
    types, attributes = dict.fromkeys(names, "constexpr"), {}
    for index, name in enumerate(names):
        if name not in constants:
            types[name], attributes[index,] = _parse_type(name, given.get(name))
    known = type(backend_of(target).parse_options({"enable_fp_fusion": True})).__dataclass_fields__
    _check_names(options, [name for name in known if name != "arch"], "Triton has no option")
    source = _source_class(function)(function, types, constants, attributes)
    try:
        return KernelRequest(source, target, {"debug": bool(function.debug), **options})
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"Triton refuses these options: {error}") from None


def _jit_function(fn: Any) -> Any:
    if not isinstance(fn, JITFunction):
        wrapped = isinstance(getattr(fn, "fn", None), JITFunction) or hasattr(fn, "configs")
        raise UsageError(
            f"{getattr(fn, '__name__', type(fn).__name__)} is not a @triton.jit function",
            hint="give the function under the autotuner (its .fn), once for each config" if wrapped else None,
        )
    return fn


def _source_class(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def _check_names(given: Iterable[str], known: list[str], complaint: str) -> None:
    for name in given:
        if name not in known:
            raise UsageError(f"{complaint} {name!r}", hint=did_you_mean(str(name), known))


def _by_name(
    signature: Mapping[str, str] | Sequence[str] | str, names: list[str], constants: Mapping[str, Any]
) -> Mapping[str, str]:
    if isinstance(signature, Mapping):
        _check_names(signature, names, "the kernel has no argument")
        return signature
    types = (
        [each for each in signature.split(",") if each.strip()] if isinstance(signature, str) else signature
    )
    run_time = [name for name in names if name not in constants]
    if len(types) not in (len(run_time), len(names)):
        raise UsageError(f"the signature has {len(types)} types, for the arguments {', '.join(run_time)}")
    return dict(zip(names if len(types) == len(names) else run_time, types, strict=True))


def _parse_type(name: str, written: str | None) -> tuple[str, list[Any]]:
    hint = (
        "types look like *fp32, i32 or fp32; add :16 for a multiple of 16, and :2g for a tensor under 2 GiB"
    )
    if written is None or written == "constexpr":
        raise UsageError(f"{name} has neither a type in the signature nor a value in constexprs", hint=hint)
    kind, *assumed = (part.strip() for part in str(written).split(":"))
    try:
        tl.str_to_ty(kind, None)
        return kind, [_ATTRIBUTES[each] for each in assumed]
    except (AssertionError, IndexError, KeyError, ValueError):
        raise UsageError(f"{written!r}, the type of {name}, is not one of Triton's", hint=hint) from None
