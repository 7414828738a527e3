"""What is registered for an operator, and is in no key: its effects, its fake, and its fallback."""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from torchext.graphs.description import TRANSFORMS, Description, account_for, custom_overloads, foreign_part
from torchext.keys.values import Opaque, hash_of
from torchext.needs import private

_TRACED_KEYS = {key for keys in TRANSFORMS.values() for key in keys}
_implicit: set[Any] = set()  # the fallbacks that Inductor itself has added, as it compiled


def by_name(name: str) -> Any:
    """None if this process has not defined it."""
    with suppress(AttributeError, RuntimeError):
        return functools.reduce(getattr, name.split("."), torch.ops)
    return None


def fake_of(operator: Any) -> Any:
    if definition := private("_library.custom_ops").OPDEFS.get(operator.name()):
        return definition._abstract_fn
    fake = (kernel := _registered(operator).fake_impl.kernel) and kernel.func
    if getattr(fake, "__qualname__", "").startswith("_check_pystubs_once."):  # its state changes with a call
        return inspect.getclosurevars(fake).nonlocals["func"]
    return fake


def effects(operator: Any) -> str:
    effect = getattr(getattr(_registered(operator), "effect", None), "effect", None)
    is_kept = custom_overloads(operator) and operator in torch.fx.node._side_effectful_functions
    return " ".join(filter(None, [effect and effect.name.lower(), "never dropped" if is_kept else ""]))


def python_of(operator: Any) -> str:
    """A custom operator's fake, or what others have put behind one of torch's. Raises `Opaque`."""
    if not custom_overloads(operator):
        functions = [*operator.py_kernels.values(), *operator.python_key_table.values()]
        functions += private("_decomp").meta_table.get(operator), fake_of(operator)
        others = tuple(filter(None, map(foreign_part, functions)))
        return "#" + hash_of(Description(TRANSFORMS).describe(others))[:24] if others else ""
    if (fake := foreign_part(fake_of(operator)) or fake_of(operator)) is None:
        return ""
    account_for(fake)  # in any case a node asks it the same questions: see `layouts`
    with suppress(Opaque):
        return "#" + hash_of(Description().describe(fake))[:24]
    return ""


def fallback(operator: Any) -> str | None:
    """What `make_fallback` has said. None where only torch can have, in a module that is not imported."""
    if (lowering := sys.modules.get("torch._inductor.lowering")) is None:
        return "" if custom_overloads(operator) else None
    if (handler := lowering.lowerings.get(operator)) in _implicit or not hasattr(
        handler, "_is_fallback_handler"
    ):
        return ""
    return f"registered {getattr(lowering._maybe_layout_constraints.get(operator), '__name__', '')}".strip()


@contextmanager
def adding_fallbacks() -> Iterator[None]:
    """Around Inductor's work. A node that hits does none of it."""
    lowerings = private("_inductor.lowering").lowerings
    before = set(lowerings)
    try:
        yield
    finally:
        _implicit.update(lowerings[each] for each in lowerings.keys() - before)


def overridden() -> str:
    """Those of ATen's kernels that a trace would run, and that Python has replaced."""
    names = (name for name in torch.library._impls if name[:5] == "aten/" and name[-5:] != "/Meta")
    return ", ".join(sorted(name for name in names if name.rpartition("/")[2] in _TRACED_KEYS))


def _registered(operator: Any) -> Any:
    return private("_library.simple_registry").singleton.find(operator.name())
