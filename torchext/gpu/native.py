"""The library built from csrc/gpu, and the C++ symbols of torch that the virtual GPU reaches."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from torchext.errors import UnsupportedError
from torchext.gpu.properties import DEVICE_COUNT, DeviceProperties
from torchext.patching import SUPPORTED, MissingHookPoint, Patches
from torchext.targets.installed import is_rocm_torch, package_root

LIBRARY = Path(__file__).with_name("libtorchext_virtual.so")
POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)

_NUMBERS = (
    "major",
    "minor",
    "multi_processor_count",
    "shared_memory_per_block",
    "warp_size",
    "regs_per_multiprocessor",
    "max_threads_per_multi_processor",
    "max_threads_per_block",
)


class _Device(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("arch", ctypes.c_char_p),
        ("memory", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("count", *_NUMBERS)),
    )


def torch_directory() -> Path:
    if (directory := package_root("torch")) is None:
        raise UnsupportedError("torch is not installed", hint="install the build of torch that the nodes run")
    return directory


@functools.cache
def library() -> ctypes.CDLL:
    """On a ROCm build, HIP's callers bind to the answers here, provided that they are loaded later."""
    try:
        loaded = ctypes.CDLL(str(LIBRARY), ctypes.RTLD_GLOBAL if is_rocm_torch() else ctypes.RTLD_LOCAL)
    except OSError as error:
        raise UnsupportedError(
            "torchext's native library did not load", evidence=[str(error)], hint="reinstall torchext"
        ) from None
    loaded.torchext_constant_function.argtypes = [ctypes.c_ssize_t]
    loaded.torchext_constant_function.restype = ctypes.c_void_p
    return loaded


def set_device(properties: DeviceProperties) -> None:
    numbers = (getattr(properties, name) for name in _NUMBERS)
    name, arch = properties.name.encode(), properties.gcnArchName.encode()
    library().torchext_set_device(
        ctypes.byref(_Device(name, arch, properties.total_memory, DEVICE_COUNT, *numbers))
    )


def constant_function(value: int) -> int:
    """The address of a C function that returns `value`."""
    return int(library().torchext_constant_function(value))


def torch_symbol(library_name: str, symbol: str) -> int:
    try:
        loaded = ctypes.CDLL(str(torch_directory() / "lib" / library_name))
        return ctypes.addressof(ctypes.c_char.in_dll(loaded, symbol))
    except (OSError, ValueError) as error:
        raise MissingHookPoint(
            f"this torch's {library_name} lacks a symbol",
            evidence=[str(error)],
            hint=SUPPORTED,
        ) from None


def set_pointer(patches: Patches, address: int, target: Any) -> None:
    """Point the pointer at `address` to a ctypes array or function, which the patch keeps alive."""
    patches.set(ctypes.c_void_p.from_address(address), "value", ctypes.cast(target, ctypes.c_void_p).value)
    _kept.append(target)


_kept: list[Any] = []
