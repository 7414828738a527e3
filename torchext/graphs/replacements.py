"""Which of torch's functions someone has replaced. A place is `module:name`, or `module:Class.name`.

Any compile may run any function of the compilers' own, so all of those are looked at. Of torch's other
functions, only those count that the code which ran can have called.
"""

import functools
import operator
import re
import sys
import types
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from torchext.graphs.description import Description, described_or_versioned
from torchext.keys.values import Opaque, hash_of, plain_text
from torchext.observation import is_torchs_or_pythons, package_of

INDUCTOR = ("torch._inductor",)
# What AOTAutograd runs, whose work a lowered graph shows.
TRACERS = tuple(
    f"torch.{name}"
    for name in (
        "_functorch",
        "_decomp",
        "_refs",
        "_prims",
        "_meta_reg",
        "_subclasses",
        "_higher_order",
        "_dispatch",
        "fx",
    )
)
# These tell of the machine, or load and run what is compiled. A virtual GPU and a node differ in them.
_NO_CODE = re.compile(
    r"torch\.(_C$|_C\._(cudnn|dynamo)|_dynamo|_logging|_utils_internal|accelerator|backends|compiler|cpu|cuda"
    r"|distributed(\.distributed_c10d)?$|profiler|autograd\.profiler|_tensor_str"
    r"|_inductor\.(runtime|async_compile|codecache|compile_worker|cpp_builder|cudagraph|remote_cache|debug))"
)
_OPERATIONS = ("torch", "torch.functional", "torch.nn.functional")
_OF_OPERATIONS = re.compile(
    r"(math|torch(\.functional|\.nn\.functional|\._C\._\w+|\.linalg|\.special|\.fft)?):"
)
_TENSOR = "torch:Tensor."
# Code spells these with signs.
_SIGNS = re.compile(
    r"__([ri]?(add|sub|mul|matmul|\w+div|mod|pow|and|x?or|\wshift)|neg|invert|[gs]etitem|[gl][te]|eq|ne)__"
)
_WRAPPED = ("__func__", "func", "fget", "__wrapped__")
_scanned: dict[str, tuple[list[Any], list[Any], dict[str, Any] | None]] = {}


def in_the_compilers(packages: tuple[str, ...] = INDUCTOR + TRACERS) -> dict[str, Any]:
    """The replacements there, by place."""
    names = (name for name in list(sys.modules) if name.startswith(packages) and _is_compilers(name))
    return {place: value for name in names for place, value in _scan(name).items()}


def among_the_operations() -> dict[str, Any]:
    """The replacements of torch's operations, for an entry of which nobody saw what it called."""
    known = {*dir(torch._C._VariableFunctions), *torch.functional.__all__}
    found = {place: value for name in _OPERATIONS for place, value in _scan(name).items()}
    found |= {_TENSOR + name: value for name, value in vars(torch.Tensor).items() if _foreign(value)}
    return {
        place: value
        for place, value in found.items()
        if "functional" in place or re.split("[:.]", place)[-1] in known or _SIGNS.search(place)
    }


def places_read(ran: Mapping[types.CodeType, dict[str, Any]]) -> set[str]:
    """Each function outside the compilers that this code of torch's is, or names."""
    places, names = set[str](), {*filter(_SIGNS.fullmatch, dir(torch.Tensor))}
    for code, namespace in ran.items():
        names.update(code.co_names)
        home, own = namespace["__name__"], getattr(code, "co_qualname", code.co_name)
        places.update([f"{home}:{own}"] if "<" not in own else [], _reached(home, namespace, code.co_names))
    places = {each for each in places if _is_watched(each.partition(":")[0])}
    places.update(_TENSOR + name for name in names.intersection(dir(torch.Tensor)))
    return {place for place in places if callable(value := at(place)) and not _is_ours(value)}


def at(place: str) -> Any:
    """Without importing anything: nobody has changed a module that is not imported."""
    module, _, path = place.partition(":")
    first, *rest = path.split(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(first)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, found)


def describe(place: str, value: Any) -> str:
    """Empty for most of torch's own. Raises `Opaque`."""
    if (function := _foreign(value)) is not None:
        try:  # a lowered graph shows what those outside the compilers did
            is_exact = not _is_compilers(place.partition(":")[0])
            return (
                "#"
                + hash_of(Description().describe(value) if is_exact else described_or_versioned(function))[
                    :24
                ]
            )
        except Opaque as error:
            raise Opaque(f"the replacement of {place.replace(':', '.')} ({error})") from None
    if not _OF_OPERATIONS.match(place) or _is_ours(value):
        return ""
    # One of torch's operations may stand for another, or have been given other defaults.
    name, given = (
        getattr(value, "__name__", ""),
        [getattr(value, each, None) for each in ("__defaults__", "__kwdefaults__")],
    )
    defaults = plain_text(given) if any(given) else None
    return (name if not place.endswith((f":{name}", f".{name}")) else "") + (
        f"({hash_of(defaults)[:8]})" if defaults else ""
    )


def described(found: Mapping[str, Any]) -> dict[str, str]:
    return {place: describe(place, value) for place, value in found.items()}


@functools.cache
def _is_compilers(module: str) -> bool:
    return module.startswith(INDUCTOR + TRACERS) and not _NO_CODE.match(module)


@functools.cache
def _is_watched(module: str) -> bool:
    is_torchs = module.partition(".")[0] == "torch"
    return module in ("math", "operator") or (
        is_torchs and not (_is_compilers(module) or _NO_CODE.match(module))
    )


def _reached(home: str, namespace: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[str]:
    """Its globals, and their attributes as far as modules lead."""
    left, seen = [(home, namespace)], {home}
    for module, members in left:
        for name in members.keys() & names:
            if not isinstance(value := members[name], types.ModuleType):
                yield f"{module}:{name}"
            elif (inner := value.__name__) not in seen and sys.modules.get(inner) is value:
                seen.add(inner)
                left.append((inner, vars(value)))


def _scan(module: str) -> dict[str, Any]:
    """Each look-up asks, so a module is gone through again only once something in it is another object."""
    spaces, members, found = _scanned.get(module, ([], [], None))
    now = list(chain.from_iterable(space.values() for space in spaces))
    if found is None or len(now) != len(members) or any(map(operator.is_not, now, members)):
        own = getattr(sys.modules[module], "__dict__", {})
        owners = {"": own} | {
            f"{name}.": vars(value)
            for name, value in own.items()
            if type in type(value).__mro__ and value.__module__ == module and module not in _OPERATIONS
        }
        items = [
            (f"{module}:{at}{name}", each) for at, space in owners.items() for name, each in space.items()
        ]
        found = {place: each for place, each in items if _foreign(each) is not None}
        _scanned[module] = [*owners.values()], [each for _, each in items], found
    return found


def _foreign(value: Any) -> Any:
    """Whatever of others' is called in its place, or None."""
    kind = type(value)
    if kind is types.FunctionType:
        if not is_torchs_or_pythons(package_of(value.__globals__)):
            return value
        inner = value.__dict__.get("__wrapped__")
        return inner and _foreign(inner)
    if not callable(value) and kind not in (staticmethod, classmethod, property):
        return None
    package = str((value if type in kind.__mro__ else kind).__module__).partition(".")[0]
    if not is_torchs_or_pythons(package) or package == "unittest":
        return value
    if package in ("builtins", "functools"):
        return next(filter(None, (_foreign(getattr(value, name, None)) for name in _WRAPPED)), None)
    return None


def _is_ours(value: Any) -> bool:
    return package_of(getattr(value, "__globals__", {})) == "torchext"
