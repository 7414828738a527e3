"""The process's HIP runtime, as the loader finds it: its GPUs, and device memory that needs no ROCm torch."""

import ctypes
import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchext.bundle import _shim
from torchext.errors import HipError
from torchext.targets import Profile, profile_of_device
from torchext.targets.installed import is_rocm_torch

_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2


@dataclass(frozen=True)
class Runtime:
    path: str
    version: str  # empty where HIP does not tell


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    target_id: str  # as HIP reports it, so after HSA_OVERRIDE_GFX_VERSION
    memory: int
    profile: Profile


def bind_torchs_copy() -> None:
    """A ROCm torch brings its own HIP, and a process must not load two."""
    if is_rocm_torch():
        importlib.import_module("torch")


def runtime() -> Runtime:
    """Raises UnsupportedError where there is no HIP."""
    bind_torchs_copy()
    path, number = _shim.hip_runtime()
    return Runtime(path, f"{number // 10**7}.{number // 10**5 % 100}.{number % 10**5}" if number else "")


def devices() -> tuple[Device, ...]:
    """The GPUs that HIP shows. This starts the runtime, which a process should not do before it forks."""
    bind_torchs_copy()
    return tuple(
        Device(index, name, target_id, memory, profile_of_device(target_id, called=name, **properties))
        for index, name, target_id, memory, properties in _shim.hip_devices()
    )


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Makes a GPU the calling thread's current one."""
    previous = ctypes.c_int()
    _call("hipGetDevice", ctypes.byref(previous))
    _call("hipSetDevice", index)
    try:
        yield
    finally:
        _call("hipSetDevice", previous)


class DeviceMemory:
    """Bytes on the current GPU, which a kernel takes in place of a tensor. Freed when its `with` ends."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._address = ctypes.c_void_p()
        _call("hipMalloc", ctypes.byref(self._address), ctypes.c_size_t(size))

    def __enter__(self) -> "DeviceMemory":
        return self

    def __exit__(self, *exception: object) -> None:
        _call("hipFree", self._address)  # waits for the kernels that use it

    def data_ptr(self) -> int:
        return self._address.value or 0

    def write(self, data: bytes) -> None:
        if len(data) != self._size:
            raise ValueError(f"{len(data)} bytes do not fill {self._size}")
        _call("hipMemcpy", self._address, data, ctypes.c_size_t(self._size), _HOST_TO_DEVICE)

    def read(self) -> bytes:
        """The contents, once the GPU has finished its work."""
        _call("hipDeviceSynchronize")
        data = ctypes.create_string_buffer(self._size)
        _call("hipMemcpy", data, self._address, ctypes.c_size_t(self._size), _DEVICE_TO_HOST)
        return data.raw


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(runtime().path)
    library.hipGetErrorName.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    library = _library()
    if status := getattr(library, function)(*arguments):
        library.hipGetLastError()
        raise HipError(f"{function} returned {status} ({library.hipGetErrorName(status).decode()})")
