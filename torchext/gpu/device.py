"""Patch group: `torch.version` and `torch.cuda` describe the profile.

The answers sit beneath torch.cuda's public functions, which stay torch's own. Dynamo knows those by
identity and folds them to constants, as it does on a node.
"""

from typing import Any

import torch

from torchext.gpu.properties import DEVICE_COUNT, DeviceProperties, current_properties
from torchext.gpu.stand_ins import (
    AcceleratorGraph,
    Capture,
    Event,
    ExternalStream,
    Generator,
    Graph,
    Stream,
    nothing,
    refused,
)
from torchext.gpu.state import VirtualGpu
from torchext.patching import Patches, expect
from torchext.targets import TARGETS, Profile
from torchext.targets.installed import is_rocm_torch

_ROCM_VERSION = "7.2.0"  # assumed where torch is not a ROCm build


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before: int = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return before


def _maybe_exchange_device(index: int) -> int:
    """Dynamo has a handler for each of the two, so they cannot be one object."""
    return _exchange_device(index)


def _stream(index: int) -> tuple[int, int, int]:
    return 0, index, int(torch._C._autograd.DeviceType.CUDA)


_RUNTIME = {
    "_cuda_getDeviceCount": lambda: VirtualGpu.current.gpus,
    "_cuda_getDevice": lambda: torch.accelerator.current_device_index(),
    "_cuda_setDevice": _exchange_device,
    "_cuda_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice": _maybe_exchange_device,
    "_cuda_getArchFlags": lambda: " ".join(TARGETS),
    "_cuda_getCurrentStream": _stream,
    "_cuda_getDefaultStream": _stream,
    "_cuda_getCurrentRawStream": lambda index: 0,
    "_cuda_isCurrentStreamCapturing": lambda: False,
    "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
    "_cuda_canDeviceAccessPeer": lambda one, other: one != other,
    "_cuda_getCurrentBlasHandle": lambda: 0,
    "_cuda_getCurrentSolverHandle": lambda: 0,
    "_cuda_sleep": nothing,
    "_cuda_jiterator_compile_and_launch_kernel": refused("torch.cuda.jiterator"),
    "_cuda_setStream": nothing,
    "_cuda_synchronize": nothing,
    "_cuda_emptyCache": nothing,
    "_accelerator_synchronizeDevice": nothing,
    "_accelerator_getDefaultGenerator": lambda index: torch.cuda.default_generators[index],
    "_accelerator_emptyCache": nothing,
}

# What torch.cuda would ask amdsmi. The GPU is idle.
_SENSORS = {
    **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw"), lambda device=None: 0),
    "clock_rate": lambda device=None: current_properties().clock_rate // 1000,
    "device_memory_used": lambda device=None: torch.cuda.memory_reserved(device),
}


def define(patches: Patches, owner: Any, name: str, value: Any) -> None:
    """Set a name that the CPU wheel, or a build that has not met a GPU, does not have."""
    if not hasattr(owner, name):
        setattr(owner, name, None)
        patches.on_undo(lambda: delattr(owner, name))
    patches.set(owner, name, value)


def offer(patches: Patches, gpus: int) -> None:
    VirtualGpu.current.gpus = gpus
    patches.set(torch.cuda, "_cached_device_count", gpus)


def install(patches: Patches) -> None:
    if not is_rocm_torch():
        patches.set(torch.version, "hip", _ROCM_VERSION)
        patches.set(torch.version, "cuda", None)
        define(patches, torch.version, "rocm", _ROCM_VERSION)
    for name, answer in _RUNTIME.items():
        define(patches, torch._C, name, answer)
    define(patches, torch.cuda, "_get_device_properties", lambda _: current_properties())
    # Dynamo takes this type for a constant.
    patches.set(torch.cuda, "_CudaDeviceProperties", DeviceProperties)
    patches.set(torch.cuda, "_initialized", True)
    patches.set(torch.cuda, "_is_in_bad_fork", lambda: False)
    offer(patches, VirtualGpu.current.gpus)
    patches.set(torch.cuda, "_device_count_amdsmi", lambda: VirtualGpu.current.gpus)
    patches.set(torch.cuda, "_exchange_device", _exchange_device)
    patches.set(torch.cuda, "_maybe_exchange_device", _maybe_exchange_device)
    for name, answer in _SENSORS.items():
        define(patches, torch.cuda, f"_get_amdsmi_{name}", answer)
    define(
        patches, torch.cuda.memory, "_get_amdsmi_device_index", lambda device: torch.cuda.device(device).idx
    )
    for module in (torch.cuda, torch.cuda.streams):
        for kind in (Stream, ExternalStream, Event):
            patches.set(module, kind.__name__, kind)
    define(patches, torch.cuda, "get_stream_from_external", ExternalStream)
    if hasattr(torch.accelerator, "Graph"):
        define(patches, torch.accelerator, "Graph", AcceleratorGraph)
    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, "CUDAGraph", Graph)
        patches.set(module, "graph", Capture)
        patches.set(module, "graph_pool_handle", Graph().pool)
    patches.set(torch.cuda, "default_generators", tuple(map(Generator.on, range(DEVICE_COUNT))))
    patches.set(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)


def check(profile: Profile) -> None:
    from torch._dynamo.utils import common_constant_types
    from torch._inductor.runtime.hints import DeviceProperties as InductorProperties

    seen = InductorProperties.create(torch.device("cuda", 0))
    expect(
        "Inductor's device",
        (seen.type, seen.cc, seen.multi_processor_count, seen.warp_size),
        ("hip", profile.target, profile.compute_units, profile.wave_size),
    )
    expect("whether Dynamo folds device properties", DeviceProperties in common_constant_types, True)
    expect("torch.cuda.is_available()", torch.cuda.is_available(), True)
