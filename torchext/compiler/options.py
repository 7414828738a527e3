"""Triton's compile options, taken out of one target's terms and put into another's.

`@triton.jit` hands over options that are already resolved for its GPU: `arch`, the allowed dot
precisions, the fp8 types. Only those that differ from that GPU's defaults say anything about the kernel.
"""

import functools
import json
import operator
import os
from collections.abc import Mapping
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from torchext.compiler.exclusive import quietly
from torchext.targets import target_like
from torchext.targets.installed import file_digest

LIBRARIES = "extern_libs"
_parsed: dict[tuple[Any, ...], tuple[Any, Any]] = {}


def gpu_target(target: str) -> Any:
    return GPUTarget("hip", target, target_like(target).wave_size)


@functools.cache
def backend_of(target: str) -> Any:
    return make_backend(gpu_target(target))


@functools.cache
def _defaults(target: str) -> dict[str, Any]:
    resolved = backend_of(target).parse_options({"enable_fp_fusion": True})
    return {name: getattr(resolved, name) for name in resolved.__dataclass_fields__}


def parse_options(given: Mapping[str, Any], target: str, variables: Mapping[str, Any]) -> tuple[Any, Any]:
    """Triton's options object and its portable form. A program uses few sets of options, each many times."""
    topic = (target, repr(given), knobs.language.default_fp_fusion, *variables.values())
    if (parsed := _parsed.get(topic)) is None:
        resolved = backend_of(target).parse_options(dict(given))
        parsed = resolved, portable_options(resolved, target)
        if LIBRARIES not in parsed[1]:  # a library's file may change
            _parsed[topic] = parsed
    return parsed


def user_libraries(resolved: Any, target: str) -> dict[str, str]:
    """Name -> path of the device libraries that are not Triton's own."""
    ours = _defaults(target)[LIBRARIES]
    return {name: os.fspath(path) for name, path in resolved.extern_libs if (name, path) not in ours}


def portable_options(resolved: Any, target: str) -> dict[str, Any]:
    """The options as JSON values that mean the same on every target. Libraries appear as digests."""
    # The default of enable_fp_fusion follows a variable, so it is always stated.
    portable: dict[str, Any] = {"enable_fp_fusion": bool(resolved.enable_fp_fusion)}
    for name, default in _defaults(target).items():
        value = getattr(resolved, name)
        if value != default and name != LIBRARIES and _as_tuples(value) != default:
            portable[name] = json.loads(json.dumps(value, default=operator.index))  # as NumPy's integers
    if libraries := user_libraries(resolved, target):
        portable[LIBRARIES] = {name: file_digest(path).hex() for name, path in libraries.items()}
    return portable


def resolve_options(portable: Mapping[str, Any], target: str, libraries: Mapping[str, str]) -> Any:
    """Triton's options object for `target`. `libraries` gives the path of each of the user's."""
    given = {name: _as_tuples(value) for name, value in portable.items() if name != LIBRARIES}
    with quietly():
        return backend_of(target).parse_options({**given, LIBRARIES: dict(libraries)})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
