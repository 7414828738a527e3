"""Patch group: Triton's active driver describes the profile, loads by reading, and launches nothing."""

import fcntl
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends import backends
from triton.backends.amd.driver import HIPDriver
from triton.backends.driver import GPUDriver

from torchext.gpu import memory
from torchext.gpu.properties import current_properties
from torchext.gpu.stand_ins import GUESSED_TIME
from torchext.gpu.state import Timed, VirtualGpu
from torchext.patching import Patches, expect
from torchext.targets import Profile
from torchext.targets.installed import triton_identity


class _Runtime:
    """Stands for the C helper that Triton builds against HIP."""

    def get_device_properties(self, device: int) -> dict[str, Any]:
        properties = current_properties()
        return {
            "arch": properties.gcnArchName,
            "warpSize": properties.warp_size,
            "max_shared_mem": properties.shared_memory_per_block,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "max_threads_per_sm": properties.max_threads_per_multi_processor,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
            "cooperativeLaunch": 1,
        }

    def load_binary(self, name: str, code: bytes, lds: int, device: int) -> tuple[int, int, int, int, int]:
        """Handles, registers, spills and the largest block. HIP reads the last three from the same place."""
        from torchext.bundle import CodeObject

        kernel = CodeObject.parse(code).kernel(name)
        return 1, 1, kernel.vgprs, kernel.private_bytes // 4, kernel.max_workgroup_size

    def unload_module(self, module: int) -> None:
        pass


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        pass

    def __call__(self, *args: Any) -> None:
        for argument in args:
            memory.forget(argument)


def _benchmark(call: Callable[[], Any], *, quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    call()  # an autotuner's candidate is compiled by its first launch
    VirtualGpu.current.tell(Timed())
    return GUESSED_TIME if quantiles is None else [GUESSED_TIME] * len(quantiles)


class VirtualDriver(HIPDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        GPUDriver.__init__(self)
        self.utils = _Runtime()
        self.launcher_cls = _Launcher

    def get_benchmarker(self) -> Callable[..., Any]:
        return _benchmark


def _once_a_build(triton_key: Callable[[], str]) -> Callable[[], str]:
    """It reads all of libtriton, so the first run to get here does it for the others."""
    root = VirtualGpu.current.shared

    @functools.cache
    def shared() -> str:
        name = f"triton-{hashlib.sha256(triton_identity().encode()).hexdigest()}"
        with open(root / name, "a+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if not (key := os.pread(file.fileno(), 1 << 20, 0).decode()):
                file.write(key := triton_key())
            return key

    return shared


def install(patches: Patches) -> None:
    # Triton's NVIDIA driver may look for the hardware itself, and Inductor takes the first that is active.
    for name, backend in backends.items():
        patches.set(backend.driver, "is_active", staticmethod(lambda active=name == "amd": active))
    driver = VirtualDriver()
    patches.wrap(triton.runtime.cache, "triton_key", _once_a_build)
    patches.set(triton.runtime.driver, "_default", driver)
    patches.set(triton.runtime.driver, "_active", driver)


def check(profile: Profile) -> None:
    from torch._inductor.runtime.triton_helpers import set_driver_to_gpu

    set_driver_to_gpu()
    target = triton.runtime.driver.active.get_current_target()
    expect("Triton's target", (target.backend, target.arch), ("hip", profile.target))
    expect("torch's view of Triton", torch.utils._triton.has_triton(), True)
