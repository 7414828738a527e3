"""Torch writes some eager operators in Triton, for the calls that meet a condition (`torch._native`).

Our kernels take the place of its router, so the same choice is made here, and the same kernels are launched.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch

from torchext.errors import TorchextError
from torchext.gpu.failures import describe
from torchext.gpu.state import VirtualGpu
from torchext.job.misses import Miss, Reason

_IN_TRITON = ("triton", "helion", "native")  # the last is plain Python over other operators
_NO_FALLBACK = SimpleNamespace(call_boxed=lambda *_, **__: None)


def launch_kernels(name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The result is dropped: the operator is evaluated as ever, so that small values stay known."""
    overrides = getattr(sys.modules.get("torch._native.registry"), "_graphs", {})
    for override in overrides.get((str(name).removeprefix("aten::"), "CUDA"), ()):
        try:
            if override.active and not hasattr(override, "cond_fn"):  # before 2.14 each chooses for itself
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                override.override_fn(keys, *args, **kwargs, fallback_kernel=_NO_FALLBACK)
                return
            if not (override.active and override.cond_fn(*args, **kwargs)):
                continue
            if override.dsl_name in _IN_TRITON:
                override.impl_fn(*args, **kwargs)
                return
            why = f"torch writes it in {override.dsl_name}, and a pack holds Triton's kernels only"
        except TorchextError:
            raise
        except Exception as error:
            why = f"torch's own kernel for it stopped on the virtual GPU, at {describe(error)[0]}"
        VirtualGpu.current.note(f"{name} is not prebuilt: {why}")
        Miss(
            "kernel",
            f"of {name}",
            Reason.COMPILED_ON_THE_NODE,
            f"{why}; TORCH_DISABLE_NATIVE_JIT=1 turns it off",
        ).count()
        return
