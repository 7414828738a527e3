"""Tensors on the virtual GPU: ordinary `cuda` tensors whose addresses lead nowhere.

Dynamo therefore sees the Tensor and Parameter objects that it sees on a node, and a model of any size
takes no memory. A storage may have known values, held on the host. Inductor reads those of constants.
Or it may have guessed ones, which let a program go on and never reach the compiler.
"""

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchext.gpu.state import VirtualGpu
from torchext.targets.installed import is_rocm_torch

_VALUES, _GUESSED, _BLOCK = "_torchext_values", "_torchext_guessed", "_torchext_block"
_ALIGNMENT = 512  # the caching allocator's
_DLPACK_CUDA, _DLPACK_ROCM = 2, 10
_CAPSULE_NAME = b"dltensor"

_next_address = 1 << 60  # outside every address space, so a stray read faults instead of finding zeros
_lock = threading.RLock()
used = collections.Counter[int]()  # bytes, by device


class _Block:
    """What the caching allocator would hold for one storage."""

    def __init__(self, storage: Any) -> None:
        self.index, self.size = storage.device.index, 0
        self.resize(storage.nbytes())
        weakref.finalize(storage, self.resize, 0).atexit = False

    def resize(self, size: int) -> None:
        with _lock:
            used[self.index] += _rounded(size) - _rounded(self.size)
            is_larger, self.size = size > self.size, size
        if is_larger:
            VirtualGpu.current.reach(used[self.index])


def _rounded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def block_of(storage: Any) -> _Block | None:
    return getattr(storage, _BLOCK, None)


class _DLTensor(ctypes.Structure):
    """DLPack's DLManagedTensor: the one way that every build of torch adopts a foreign pointer."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _descriptor(dtype: Any) -> _DLTensor:
    """Kept for good: torch looks at its null deleter whenever it frees a tensor."""
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=dtype, device="cpu"))
    code = _DLTensor.from_address(_open_capsule(capsule, _CAPSULE_NAME)).dtype
    return _DLTensor(device_type=_DLPACK_ROCM if is_rocm_torch() else _DLPACK_CUDA, dtype=code)


def allocate(size: Sequence[int], stride: Sequence[int], dtype: Any, index: int | None = None) -> Any:
    """A new tensor with unknown values."""
    global _next_address
    descriptor = _descriptor(dtype)
    with _lock:
        descriptor.data = _next_address
        descriptor.device_index = torch.accelerator.current_device_index() if index is None else index
        descriptor.rank = len(size)
        descriptor.shape = (ctypes.c_int64 * len(size))(*size)
        descriptor.strides = (ctypes.c_int64 * len(size))(*stride)
        tensor = torch._C._from_dlpack(_new_capsule(ctypes.addressof(descriptor), _CAPSULE_NAME, None))
        _next_address += _rounded((storage := tensor.untyped_storage()).nbytes() + 1)
    setattr(storage, _BLOCK, _Block(storage))
    return tensor


def allocate_storage(size: int, index: int | None = None) -> Any:
    return allocate([size], [1], torch.uint8, index).untyped_storage()


def take_workspace(index: int) -> None:
    """The first matrix product on a device does, for good."""
    if index not in VirtualGpu.current.workspaces:
        try:
            size = torch.backends.cuda.cublas_workspace_size()
        except (AttributeError, RuntimeError):  # only a recent ROCm build can say
            size = 32 << 20
        VirtualGpu.current.workspaces[index] = allocate_storage(size, index)


def is_virtual(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def has_values(tensor: Any) -> bool:
    return tensor.numel() == 0 or hasattr(tensor.untyped_storage(), _VALUES)


def is_known(tensor: Any) -> bool:
    return tensor.numel() == 0 or (has_values(tensor) and not hasattr(tensor.untyped_storage(), _GUESSED))


def mark(tensor: Any, *, guessed: bool) -> None:
    """Says what its storage's values are worth."""
    if guessed:
        setattr(tensor.untyped_storage(), _GUESSED, True)
    else:
        vars(tensor.untyped_storage()).pop(_GUESSED, None)


def is_small(tensor: Any) -> bool:
    """Whether its values are worth computing. Integers decide shapes and loops, so more of those are."""
    return bool(tensor.untyped_storage().nbytes() <= (1 << 20 if tensor.is_floating_point() else 16 << 20))


def fills_storage(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def values(tensor: Any) -> Any:
    """A CPU tensor with the same layout, through which the values are read and written.

    The caller writes them all, unless there were some.
    """
    storage = tensor.untyped_storage()
    if not hasattr(storage, _VALUES):
        setattr(storage, _VALUES, torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu"))
    host = getattr(storage, _VALUES).untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def forget(value: Any) -> None:
    """`value`, if it is a tensor, was written by something that the virtual GPU does not compute."""
    if is_virtual(value):
        vars(value.untyped_storage()).pop(_VALUES, None)
