"""What changes a graph's code, and is not in torch's key. Each has the name that a user knows it by."""

import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from torchext.graphs import inspection, storages
from torchext.graphs.description import (
    TRANSFORMS,
    Description,
    accounting,
    custom_overloads,
    described_or_versioned,
    foreign_part,
)
from torchext.keys.values import Opaque
from torchext.needs import private

# These choose layouts and kernels in torch's C++.
_VARIABLES = (
    "PYTORCH_MIOPEN_SUGGEST_NHWC",
    "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
)
ATTENTION_LIBRARY = "torch.backends.cuda.preferred_rocm_fa_library()"
SHARED = "inputs that share a storage"
_ALIGNMENT = 16  # bytes
_patterns: dict[int, tuple[Any, list[Any]]] = {}  # torch has thousands, and each is looked into once


def settings(gm: Any, inputs: Sequence[Any], static: Sequence[int]) -> dict[str, Any]:
    """`static` are the positions of the inputs whose address Inductor takes for fixed, as a parameter's."""
    operations = inspection.operations(gm)
    found = switches() | of_inputs(inputs, static, operations)
    for node in inspection.all_nodes(gm) if "_enter_autocast" in operations else ():
        if getattr(node.target, "__name__", "") == "_enter_autocast" and node.args[1] is None:
            found[f"torch.get_autocast_dtype({node.args[0]!r})"] = torch.get_autocast_dtype(node.args[0])
    return found


def switches() -> dict[str, Any]:
    cuda = torch.backends.cuda
    found: dict[str, Any] = {name: os.environ.get(name) for name in _VARIABLES}
    found |= {
        "torch.backends.cudnn.enabled": torch.backends.cudnn.enabled,
        "torch.backends.cuda.flash_sdp_enabled": cuda.flash_sdp_enabled(),
        "torch.backends.cuda.mem_efficient_sdp_enabled": cuda.mem_efficient_sdp_enabled(),
        "torch.backends.cuda.math_sdp_enabled": cuda.math_sdp_enabled(),
    }
    return found | {name: value for name, value in _unusual_switches() if value}


def of_inputs(inputs: Sequence[Any], static: Sequence[int], operations: Sequence[str]) -> dict[str, Any]:
    # A graph that writes to an input is compiled for the other inputs that see the write.
    found = {"inputs that overlap": inspection.overlapping(inputs)}
    return found | {name: value for name, value in _unusual_inputs(inputs, static, operations) if value}


def _unusual_switches() -> Iterator[tuple[str, Any]]:
    """These are in a key only where they are true, so they leave the keys of other graphs as they were."""
    backends, config = torch.backends, torch._inductor.config
    # "Default" is AOTriton, and a ROCm build says so once it has been asked.
    library = backends.cuda.preferred_rocm_fa_library().name
    yield ATTENTION_LIBRARY, library not in ("Default", "AOTriton") and library
    in_halves = backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    yield "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp", in_halves
    yield "torch.backends.mkldnn.enabled = False", not backends.mkldnn.enabled
    yield "backed_size_oblivious", private("fx.experimental._config").backed_size_oblivious
    if config.max_autotune or config.max_autotune_gemm:  # a library reads it when it runs, a template before
        yield "torch.backends.cudnn.allow_tf32 = False", backends.cudnn.conv.fp32_precision != "tf32"


def _unusual_inputs(
    inputs: Sequence[Any], static: Sequence[int], operations: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    tensors = {number: each for number, each in enumerate(inputs) if inspection.is_strided(each)}
    offsets = {number: each.storage_offset() for number, each in tensors.items()}
    starts = {
        n: inspection.hint(offsets[n]) * tensors[n].element_size() for n in sorted({*static} & {*tensors})
    }
    yield SHARED, storages.shared(inputs)
    yield "parameters that are not aligned to 16 bytes", [n for n, at in starts.items() if at % _ALIGNMENT]
    if any("as_strided" in name for name in operations):
        moved = {number: str(at) for number, at in offsets.items() if inspection.hint(at)}
        yield "inputs' storage offsets", moved or "none"
    leaves = {number: each for number, each in tensors.items() if each.requires_grad and each.is_leaf}
    dtypes = {number: getattr(each, "grad_dtype", each.dtype) for number, each in leaves.items()}
    yield "grad_dtype", {number: dtype for number, dtype in dtypes.items() if dtype != leaves[number].dtype}
    # No guard holds the bounds of a size that has no example.
    sizes = [each for each in inputs if isinstance(each, torch.SymInt) and each.node.hint is None]
    yield "bounds of unbacked sizes", [str(each.node.shape_env.bound_sympy(each.node.expr)) for each in sizes]


def autocast() -> dict[str, Any]:
    """torch 2.11 has only whether any is on, and 2.15 more than a miss can show."""
    return {
        kind: torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)
    }


def decompositions(table: Mapping[Any, Any]) -> dict[str, str]:
    """Those that are not torch's own. `Opaque` if one of torch's operators has one that cannot be described.

    A custom operator's is then left unaccounted for, so only a graph whose trace runs it is refused.
    """
    found = {}
    for operator, function in table.items():
        if each := foreign_part(function):
            name = f"the decomposition of {operator}"
            try:
                with accounting(set()):
                    Description(TRANSFORMS).describe(each)
                found[name] = Description(TRANSFORMS).describe(each)
            except Opaque as error:
                if not custom_overloads(operator):
                    what = f"{error}{_variable_behind(error, each)}"
                    raise Opaque(f"{what}, in {each.__module__}'s decomposition of {operator}") from None
                found[name] = "not described"
    return found


def _variable_behind(error: Opaque, function: Any) -> str:
    for name in filter(function.__globals__.__contains__, function.__code__.co_names):
        try:
            with accounting(set()):
                Description(TRANSFORMS).describe(function.__globals__[name])
        except Opaque as own:
            if own.args == error.args:
                return f" (from {name})"
    return ""


def inductors_extensions() -> dict[str, list[str]]:
    """The lowerings of torch's operators, and the patterns, that others have given Inductor."""
    found: dict[str, list[str]] = {}
    lowering, joint, later = (
        sys.modules.get(f"torch._inductor.{name}")  # nobody has added to one that is not imported
        for name in ("lowering", "fx_passes.joint_graph", "fx_passes.post_grad")
    )
    if lowering is None:
        return found
    for operator, function in (*lowering.lowerings.items(), *getattr(lowering, "user_lowerings", {}).items()):
        if (function := foreign_part(function)) and (
            getattr(operator, "namespace", "") in ("aten", "prims")
            or function is not lowering.lowerings.get(operator)
        ):
            found.setdefault(f"the lowering of {operator}", []).append(described_or_versioned(function))
    matchers = [
        *([joint.patterns, *joint.pass_patterns] if joint else []),
        *(later.pass_patterns if later else []),
    ]
    for matcher in matchers:
        for entries in matcher.patterns.values():
            for function in (function for entry in entries for function in _foreign_in(entry)):
                found.setdefault(f"the pattern {function.__name__}", []).append(
                    described_or_versioned(function)
                )
    return found


def _foreign_in(entry: Any) -> list[Any]:
    if id(entry) not in _patterns:
        functions = [each for each in vars(entry).values() if isinstance(each, types.FunctionType)]
        cells = (cell for each in functions for cell in each.__closure__ or ())
        functions += [
            each.cell_contents for each in cells if isinstance(each.cell_contents, types.FunctionType)
        ]
        _patterns[id(entry)] = entry, list(filter(None, map(foreign_part, functions)))
    return _patterns[id(entry)][1]
