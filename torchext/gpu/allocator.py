"""Patch group: torch's questions about GPU memory get the count of `memory`, and storages can be resized."""

from types import SimpleNamespace
from typing import Any

import torch

from torchext.gpu import memory
from torchext.gpu.device import define
from torchext.gpu.operators import replace
from torchext.gpu.properties import current_properties
from torchext.gpu.stand_ins import nothing, untraced
from torchext.gpu.state import VirtualGpu
from torchext.patching import Patches, expect
from torchext.targets import Profile

_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_COUNTS = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_EVENTS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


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


_RUNTIME = {
    "_cuda_memoryStats": _statistics,
    "_cuda_resetPeakMemoryStats": nothing,
    "_cuda_resetAccumulatedMemoryStats": nothing,
    "_cuda_setMemoryFraction": nothing,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_clearCublasWorkspaces": nothing,
    "_cuda_ipc_collect": nothing,
    "_accelerator_getDeviceStats": _statistics,
    "_accelerator_getMemoryInfo": _free_and_total,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_resetPeakStats": nothing,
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
    patches.set(torch.cuda, "_cudart", SimpleNamespace(cudaMemGetInfo=_free_and_total))
    patches.set(torch.UntypedStorage, "resize_", untraced(resize))
    patches.set(torch.UntypedStorage, "size", untraced(size))
    replace("inductor::resize_storage_bytes_", untraced(resize_in_graph))


def check(profile: Profile) -> None:
    tensor = torch.empty(1000, device="cuda")
    block: Any = memory.block_of(tensor.untyped_storage())
    taken = block.size
    del tensor
    expect("the memory taken, and left", (taken, block.size), (4000, 0))
