"""Patch group: Inductor's compiled code runs to its end without launching, timing or capturing."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.runtime import benchmarking, triton_heuristics

from torchext.patching import Patches, expect
from torchext.processes import send
from torchext.targets import Profile
from torchext.virtual import memory
from torchext.virtual.stand_ins import GUESSED_TIME
from torchext.virtual.worker import Worker


def _run(kernel: Any, *args: Any, **kwargs: Any) -> None:
    """A launch compiles every candidate, if that is not done yet, and then only picks among them."""
    if not kernel.launchers:
        kernel.precompile()
    del kernel.launchers[1:]
    if kernel.inductor_meta.get("coordinate_descent_tuning"):
        Worker.current.note("coordinate descent follows timings; only its starting configs are prebuilt")
    for name, argument in zip(kernel.fn.arg_names, args, strict=False):
        if kernel.custom_kernel or not name.startswith("in_ptr"):
            memory.forget(argument)


def _benchmark(benchmarker: Any, _callable: Callable[[], Any], *args: Any, **kwargs: Any) -> float:
    _callable()
    Worker.current.timings += 1
    send(None)
    return GUESSED_TIME


def _uncaptured(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return model


def install(patches: Patches) -> None:
    patches.set(triton_heuristics.CachingAutotuner, "run", _run)
    # The static launcher loads through HIP. Without it the same kernels go through Triton's driver.
    patches.set(
        triton_heuristics.StaticTritonCompileResult, "can_statically_launch", staticmethod(lambda *_: None)
    )
    patches.set(type(benchmarking.benchmarker), "benchmark_gpu", _benchmark)
    patches.wrap(compile_fx, "cudagraphify", lambda _: _uncaptured, needs=["model"])


def check(profile: Profile) -> None:
    before = Worker.current.timings
    tensor = torch.empty(1, device="cuda")
    expect("a benchmark", benchmarking.benchmarker.benchmark(torch.neg, (tensor,), {}), GUESSED_TIME)
    Worker.current.timings = before
