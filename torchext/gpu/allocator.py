"""Patch group: torch's questions about GPU memory get the count of `memory`, and storages can be resized."""

import enum
import itertools
from types import SimpleNamespace
from typing import Any

import torch

from torchext.gpu import memory
from torchext.gpu.device import define
from torchext.gpu.operators import replace
from torchext.gpu.properties import current_properties
from torchext.gpu.stand_ins import nothing, refused, untraced
from torchext.gpu.state import VirtualGpu
from torchext.patching import Patches, expect
from torchext.targets import Profile

_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_COUNTS = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_EVENTS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")

_raw: dict[int, Any] = {}  # storages that a program holds by their addresses
_fractions: dict[int, float] = {}


def _statistics(index: int) -> dict[str, Any]:
    def stat(current: int = 0, peak: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": current, "freed": 0}

    def pools(*amounts: int) -> dict[str, Any]:
        return {"all": stat(*amounts), "large_pool": stat(*amounts), "small_pool": stat()}

    return {
        **{name: pools(memory.used[index], VirtualGpu.current.peak) for name in _BYTES},
        **{name: pools() for name in _COUNTS},
        **{name: stat() for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(_EVENTS, 0),
        "max_split_size": -1,
    }


def _free_and_total(index: int) -> tuple[int, int]:
    total = current_properties().total_memory
    return max(total - memory.used[index], 0), total


def _allocate(size: int, stream: int) -> int:
    storage = memory.allocate_storage(size)
    _raw[storage.data_ptr()] = storage
    return int(storage.data_ptr())


def _free(address: int) -> None:
    del _raw[address]


def _set_fraction(fraction: float, index: int) -> None:
    _fractions[index] = fraction


class MemPool:
    """Its tensors are counted with all others."""

    _numbers = itertools.count(2)  # after the graphs' pool

    def __init__(self, allocator: Any = None, *args: Any, **kwargs: Any) -> None:
        self.id, self.allocator = (0, next(self._numbers)), allocator

    def use_count(self) -> int:
        return 1

    def snapshot(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []


_Status = enum.IntEnum("_Status", {"success": 0})
_CUDART = SimpleNamespace(
    cudaMemGetInfo=_free_and_total,
    cudaError=_Status,
    cudaGetErrorString=lambda status: "no error",
    **dict.fromkeys(
        (f"cuda{name}" for name in ("HostRegister", "HostUnregister", "ProfilerStart", "ProfilerStop")),
        lambda *_: _Status(0),
    ),
    **{name: refused(f"torch.cuda.cudart().{name}") for name in ("cudaStreamCreate", "cudaStreamDestroy")},
)
_POOLS = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool")

_RUNTIME = {
    **dict.fromkeys(_POOLS, nothing),
    "_cuda_cudaCachingAllocator_raw_alloc": _allocate,
    "_cuda_cudaCachingAllocator_raw_delete": _free,
    "_cuda_getMemoryFraction": lambda index: _fractions.get(index, 1.0),
    "_cuda_memoryStats": _statistics,
    "_cuda_resetPeakMemoryStats": nothing,
    "_cuda_resetAccumulatedMemoryStats": nothing,
    "_cuda_setMemoryFraction": _set_fraction,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_clearCublasWorkspaces": nothing,
    "_cuda_ipc_collect": nothing,
    "_accelerator_getDeviceStats": _statistics,
    "_accelerator_getMemoryInfo": _free_and_total,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_resetPeakStats": nothing,
    "_accelerator_resetAccumulatedStats": nothing,
}


def install(patches: Patches) -> None:
    """FSDP frees a parameter by resizing its storage. Here that changes what `size` says, and the count."""
    stock_resize, stock_size = torch.UntypedStorage.resize_, torch.UntypedStorage.size

    def resize(storage: Any, size: int) -> Any:
        if (block := memory.block_of(storage)) is None:
            return stock_resize(storage, size)
        block.resize(size)
        memory.forget(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return storage

    def size(storage: Any) -> int:
        return block.size if (block := memory.block_of(storage)) else stock_size(storage)

    def resize_in_graph(tensor: Any, size: int) -> None:
        resize(tensor.untyped_storage(), size)

    for name, answer in _RUNTIME.items():
        define(patches, torch._C, name, answer)
    patches.set(torch.cuda, "_cudart", _CUDART)
    for name in _POOLS:
        define(patches, torch.cuda.memory, name, nothing)
    for module in (torch.cuda, torch.cuda.memory):
        define(patches, module, "MemPool", MemPool)
    patches.set(torch.UntypedStorage, "resize_", untraced(resize))
    patches.set(torch.UntypedStorage, "size", untraced(size))
    replace("inductor::resize_storage_bytes_", untraced(resize_in_graph))


def check(profile: Profile) -> None:
    tensor = torch.empty(1000, device="cuda")
    block: Any = memory.block_of(tensor.untyped_storage())
    taken = block.size
    del tensor
    expect("the memory taken, and left", (taken, block.size), (4000, 0))
