"""The library built from csrc/gpu, and the C++ symbols of torch that the virtual GPU reaches."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchext.errors import UnsupportedError
from torchext.gpu.amdsmi import _DEVICE_IDS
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
    "L2_cache_size",
    "clock_rate",
    "memory_clock_rate",
    "memory_bus_width",
)


class _Device(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("arch", ctypes.c_char_p),
        ("memory", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("count", *_NUMBERS, "chip_id")),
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


def loader_variables(directory: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """For a process with a ROCm build of torch. Links go in `directory`."""
    # For a script that sets PYTHONPATH: HIP's callers bind when they are loaded.
    variables = {"LD_PRELOAD": f"{environ.get('LD_PRELOAD', '')} {LIBRARY}"}
    if numa := _hidden_libnuma():
        (directory / "libnuma.so").symlink_to(numa)
        variables["LD_LIBRARY_PATH"] = ":".join(
            filter(None, [environ.get("LD_LIBRARY_PATH"), str(directory)])
        )
    return variables


def _hidden_libnuma() -> Path | None:
    """rocSHMEM opens it as `libnuma.so`, a name that only a development package gives it.

    In torch 2.13 it exits if that fails, and on a machine with no GPU that exit may hang `import torch`.
    """
    own = torch_directory() / "lib"
    if not (own / "libtorch_rocshmem.so").exists() or (own / "libnuma.so").exists():
        return None
    sdk = own.parents[1] / "_rocm_sdk_core/lib/rocm_sysdeps/lib"
    places = [own, sdk, *Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64")]
    return next((path for place in places for path in place.glob("lib*numa.so.1")), None)


def set_device(properties: DeviceProperties) -> None:
    numbers = (getattr(properties, name) for name in _NUMBERS)
    name, arch = properties.name.encode(), properties.gcnArchName.encode()
    chip = _DEVICE_IDS.get(properties.name.split()[-1].partition("-")[0].lower(), "0")
    library().torchext_set_device(
        ctypes.byref(_Device(name, arch, properties.total_memory, DEVICE_COUNT, *numbers, int(chip, 16)))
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
