"""Patch group: `scaled_dot_product_attention` picks the kernel that it picks on ROCm.

A ROCm build chooses by itself, from the HIP answers in csrc/gpu. On other builds the function
pointer through which ATen asks for the choice is pointed at `choose`, which holds ROCm's rules.
"""

import ctypes
import os
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torchext.gpu import native
from torchext.gpu.properties import current_profile
from torchext.gpu.stand_ins import untraced
from torchext.patching import Patches, expect, require
from torchext.targets import Profile
from torchext.targets.installed import is_rocm_torch

_MAX_HEAD = 512
_EXPERIMENTAL = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
_SUPPORTED_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")  # AOTriton's
_EXPERIMENTAL_TARGETS = ("gfx1101", "gfx1150", "gfx1151", "gfx1200")
_HALVES = (torch.float16, torch.bfloat16)


def _has_aotriton(target: str) -> bool:
    return target in _SUPPORTED_TARGETS or (
        target in _EXPERIMENTAL_TARGETS and os.environ.get(_EXPERIMENTAL) == "1"
    )


def _all(*conditions: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return all(guard_or_false(condition) for condition in conditions)


def _fits_a_fused_kernel(query: Any, key: Any, value: Any) -> bool:
    return (
        _has_aotriton(current_profile().target)
        and all(tensor.dim() == 4 and not tensor.is_nested for tensor in (query, key, value))
        and _all(query.size(0) == key.size(0), query.size(0) == value.size(0), key.size(1) == value.size(1))
        and _all(query.size(2) != 0, key.size(2) != 0)
        and _all(query.size(3) == key.size(3), query.size(3) == value.size(3), query.size(3) <= _MAX_HEAD)
    )


def _flash(query: Any, key: Any, value: Any, mask: Any, causal: bool, grouped: bool) -> bool:
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and mask is None
        and query.dtype in _HALVES
        and _fits_a_fused_kernel(query, key, value)
        and (not causal or _all(query.size(2) == key.size(2)))
        and _all(query.size(1) % key.size(1) == 0 if grouped else query.size(1) == key.size(1))
        and (_all(*(t.stride(3) == 1 for t in (query, key, value))) or _all(query.size(3) == 1))
    )


def _efficient(query: Any, key: Any, value: Any, mask: Any) -> bool:
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype in (*_HALVES, torch.float32)
        and _fits_a_fused_kernel(query, key, value)
        and _all(query.size(3) % 8 == 0, query.size(1) == key.size(1))
        and _all(*(tensor.stride(-1) == 1 for tensor in (query, key, value)))
        and (mask is None or (mask.dtype in (torch.bool, query.dtype) and _all(mask.stride(-1) == 1)))
    )


def choose(query: Any, key: Any, value: Any, mask: Any, causal: bool, grouped: bool) -> Any:
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if (
            (backend == SDPBackend.FLASH_ATTENTION and _flash(query, key, value, mask, causal, grouped))
            or (backend == SDPBackend.EFFICIENT_ATTENTION and _efficient(query, key, value, mask))
            or (backend == SDPBackend.MATH and torch.backends.cuda.math_sdp_enabled())
        ):
            return backend
    return SDPBackend.ERROR


class _OptionalDouble(ctypes.Structure):
    _fields_ = (("value", ctypes.c_double), ("present", ctypes.c_bool))


# (query, key, value, optional mask), all by reference; then dropout, is_causal, scale and enable_gqa.
_Choice = ctypes.CFUNCTYPE(
    ctypes.c_int64, *[ctypes.c_void_p] * 4, ctypes.c_double, ctypes.c_bool, _OptionalDouble, ctypes.c_bool
)


def install(patches: Patches) -> None:
    if is_rocm_torch():
        return
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(
        native.torch_symbol("libtorch_python.so", "_Z16THPVariable_WrapRKN2at10TensorBaseE")
    )

    def answer(query: int, key: int, value: int, mask: int, _: float, causal: bool, *rest: Any) -> int:
        has_mask = ctypes.c_bool.from_address(mask + native.POINTER_SIZE).value
        with torch._C.DisableTorchFunction():
            tensors = wrap(query), wrap(key), wrap(value), wrap(mask) if has_mask else None
            return int(choose(*tensors, causal, grouped=rest[-1]))

    stub = native.torch_symbol("libtorch_cpu.so", "_ZN2at6native22_fused_sdp_choice_stubE")
    # A DispatchStub starts with its CPU function, and the cuda one follows.
    native.set_pointer(patches, stub + native.POINTER_SIZE, _Choice(untraced(answer)))


def check(profile: Profile) -> None:
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Watch(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(operator.name())
            return operator(*args, **(kwargs or {}))

    if is_rocm_torch():
        # Which GPUs have fused attention is this build's affair. That HIP's answers reach it is not.
        expect(
            "whether torch's C++ finds a HIP context", require(torch._C, "_cuda_hasPrimaryContext")(0), True
        )
        return
    query = torch.empty(1, 2, 16, 64, dtype=torch.float16, device="cuda")
    with Watch():
        torch.nn.functional.scaled_dot_product_attention(query, query, query)
    fused = "aten::_scaled_dot_product_flash_attention" in seen
    expect("the use of flash attention", fused, _has_aotriton(profile.target))
