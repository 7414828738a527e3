"""Triton's knobs and environment variables, sorted by what they do to a compile.

Knobs are read through Triton, since a program may set them in Python as well as in the environment.
A knob that a later Triton adds to these groups enters the key unless it is named here.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars

from torchext.errors import BuildError
from torchext.patching import Patches

_GROUPS = ("amd", "compilation", "language")
# For people who debug or instrument Triton itself. They expect its own pipeline to run, with its files.
_DEBUGGING_KNOBS = {
    *("amd.dump_amdgcn", "amd.dump_mir", "amd.swap_mir", "amd.swap_mir_enable_misched", "amd.codegen_path"),
    *("compilation.override", "compilation.dump_ir", "compilation.always_compile", "compilation.use_ir_loc"),
    *("compilation.enable_asan", "runtime.override_arch"),
}
_DEBUGGING_VARIABLES = {
    *("DISABLE_LLVM_OPT", "LLVM_IR_ENABLE_DUMP", "LLVM_PASS_PLUGIN_PATH", "MLIR_ENABLE_DUMP"),
    *("TRITON_ENABLE_LLVM_DEBUG", "TRITON_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS"),
}
# These leave an AMD kernel's code alone, or reach it only as one of its options.
_NEUTRAL_KNOBS = {
    *("amd.libhip_path", "amd.hsa_runtime_path", "amd.hsa_runtime_library"),
    *("compilation.store_binary_only", "compilation.front_end_debugging"),
    *("compilation.allow_non_constexpr_globals", "language.default_fp_fusion"),
}
_NEUTRAL_VARIABLES = {
    *("DISABLE_MMA_V3", "DISABLE_MMA_V5", "DISABLE_PTXAS_OPT", "NVPTX_ENABLE_DUMP", "PTXAS_OPTIONS"),
    *("LLVM_ENABLE_TIMING", "MLIR_ENABLE_TIMING", "MLIR_ENABLE_DIAGNOSTICS", "MLIR_DUMP_PATH"),
    *("MLIR_DISABLE_MULTITHREADING", "TRITON_LLVM_DEBUG_ONLY"),
}


@functools.cache
def _knobs() -> dict[str, tuple[str, Any, str]]:
    """Each knob's variable -> its dotted name, its group and its attribute."""
    return {
        knob.key: (f"{group}.{name}", getattr(knobs, group), name)
        for group in (*_GROUPS, "runtime")
        for name, knob in getattr(knobs, group).knob_descriptors.items()
        if group in _GROUPS or f"{group}.{name}" in _DEBUGGING_KNOBS
    }


def read_variables() -> tuple[dict[str, Any], str | None]:
    """The values that shape a kernel, by variable, and the name of one that asks for stock Triton."""
    values, debugging = {}, None
    for variable, (dotted, group, name) in _knobs().items():
        if dotted in _DEBUGGING_KNOBS:
            debugging = variable if getattr(group, name) else debugging
        elif dotted not in _NEUTRAL_KNOBS:
            values[variable] = getattr(group, name)
    for variable, value in get_cache_invalidating_env_vars().items():
        if variable in _DEBUGGING_VARIABLES:
            debugging = variable if value != "false" else debugging
        elif variable not in _NEUTRAL_VARIABLES and variable not in _knobs():
            values[variable] = value
    return values, debugging


@contextmanager
def variables_set_to(wanted: Mapping[str, Any]) -> Iterator[None]:
    """Gives Triton a recipe's variables. Where they are this process's own, it changes nothing."""
    current, _ = read_variables()
    with ExitStack() as undo:
        for variable in current.keys() | wanted.keys():
            if current.get(variable) != wanted.get(variable):
                _set(variable, wanted.get(variable), undo)
        if (found := read_variables()[0]) != wanted:
            wrong = sorted(
                name for name in found.keys() | wanted.keys() if found.get(name) != wanted.get(name)
            )
            raise BuildError(f"this Triton does not take the recipe's {', '.join(wrong)}")
        yield


def _set(variable: str, value: Any, undo: ExitStack) -> None:
    if variable in _knobs():
        dotted, group, name = _knobs()[variable]
        if dotted in _DEBUGGING_KNOBS | _NEUTRAL_KNOBS:
            return  # no recorded recipe holds these
        undo.enter_context(group.scope())
        setattr(group, name, value)
    elif variable not in _DEBUGGING_VARIABLES:
        undo.enter_context(Patches()).set_variable(variable, None if value is None else str(value))
