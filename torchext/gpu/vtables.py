"""Patch group: torch's C++ sees a device, and sees MIOpen rather than cuDNN.

Autograd needs a device guard and a primary context. ATen asks the same hooks which library runs
convolution and batch norm, so with ROCm's answers every build of torch makes ROCm's choice.
"""

import ctypes
import re

import torch

from torchext.gpu import native
from torchext.patching import MissingHookPoint, Patches, expect, require
from torchext.targets import Profile
from torchext.targets.installed import is_rocm_torch

_CUDA = 1  # c10::DeviceType
_GUARD_METHODS = 64  # more than DeviceGuardImplInterface has
_VTABLE_PREFIX = 2  # the offset to the object's top and its type info precede the methods

_DEVICE = {"init": 0, "isBuilt": 1, "isAvailable": 1, "hasPrimaryContext": 1, "hasCUDA": 1, "isPinnedPtr": 0}
_OTHER_STREAMS = ("getDefaultStream", "getStreamFromGlobalPool", "getNewStream")
_LIBRARIES = {
    "hasROCM": 1,
    "hasCuDNN": 0,
    "compiledWithCuDNN": 0,
    "compiledWithMIOpen": 1,
    "versionMIOpen": 30501,  # ROCm 7.2's
}


def virtual_methods(header: str, *, rocm: bool) -> list[str]:
    """The vtable slots that a header's class adds, in the order of the Itanium C++ ABI."""
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", header)
    if not rocm:
        text = re.sub(r"#\s*ifdef USE_ROCM[\s\S]*?#\s*endif", "", text)
    names = re.findall(r"\bvirtual\b[^;{(]*?(~?\w+)\s*\(", text)
    # A destructor takes two slots: one destroys, and one also frees.
    return [slot for name in names for slot in [name] * (2 if name.startswith("~") else 1)]


def _methods(*headers: str) -> list[str]:
    """Read from the headers that ship with torch, since the order changes between releases."""
    try:
        texts = [(native.torch_directory() / "include" / header).read_text() for header in headers]
    except OSError as error:
        raise MissingHookPoint(
            "torch's headers are missing", evidence=[str(error)], hint="keep torch/include in the image"
        ) from None
    return [name for text in texts for name in virtual_methods(text, rocm=is_rocm_torch())]


def _override(patches: Patches, instance: int, methods: list[str], answers: dict[str, int | str]) -> None:
    """Gives a C++ object a vtable of its own. An answer is a function's address, or another method's name."""
    prefix = _VTABLE_PREFIX * native.POINTER_SIZE
    table_type = ctypes.c_void_p * (_VTABLE_PREFIX + len(methods))
    table = table_type(*table_type.from_address(ctypes.c_size_t.from_address(instance).value - prefix))
    slots = (ctypes.c_void_p * len(methods)).from_buffer(table, prefix)
    for name, answer in answers.items():
        slots[methods.index(name)] = slots[methods.index(answer)] if isinstance(answer, str) else answer
    native.set_pointer(patches, instance, slots)


def _call(library: str, symbol: str) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_void_p)(native.torch_symbol(library, symbol))())


def _answer_hooks(patches: Patches) -> None:
    constants = {
        **_DEVICE,
        **({} if is_rocm_torch() else _LIBRARIES),
        "getPinnedMemoryAllocator": _call("libc10.so", "_ZN3c1015GetCPUAllocatorEv"),
    }
    answers = {name: native.constant_function(value) for name, value in constants.items()}
    # Called in a method's place, this takes `this` for its seed. No number is ever drawn from the result.
    answers["getNewGenerator"] = native.torch_symbol("libtorch_cpu.so", "_ZN2at6detail18createCPUGeneratorEm")
    methods = _methods(*(f"ATen/detail/{name}HooksInterface.h" for name in ("Accelerator", "CUDA")))
    expect("the list of unknown device hooks", sorted(set(answers) - set(methods)), [])
    _override(patches, _call("libtorch_cpu.so", "_ZN2at6detail12getCUDAHooksEv"), methods, {**answers})


def _replace_guard(patches: Patches) -> None:
    """torch swaps a guard that counts no device for a stand-in of its own, so show it such a guard."""
    table = (ctypes.c_void_p * _GUARD_METHODS)(*[native.constant_function(0)] * _GUARD_METHODS)
    guard = ctypes.pointer(ctypes.cast(table, ctypes.c_void_p))
    registry = native.torch_symbol("libc10.so", "_ZN3c104impl26device_guard_impl_registryE")
    native.set_pointer(patches, slot := registry + _CUDA * native.POINTER_SIZE, guard)
    require(torch._C, "_ensureCUDADeviceGuardSet")()
    # That one has a single stream for each device, and raises when it is asked for another or to wait.
    methods = _methods("c10/core/impl/DeviceGuardImplInterface.h")
    answers: dict[str, int | str] = dict.fromkeys(_OTHER_STREAMS, "getStream")
    answers |= {name: native.constant_function(1) for name in methods if re.match("synchronize|query", name)}
    _override(patches, ctypes.c_size_t.from_address(slot).value, methods, answers)


def install(patches: Patches) -> None:
    _replace_guard(patches)
    _answer_hooks(patches)
    torch.autograd.set_multithreading_enabled(False)  # the engine's device threads do not survive a fork
    patches.on_undo(lambda: torch.autograd.set_multithreading_enabled(True))


def check(profile: Profile) -> None:
    expect("torch's accelerator", torch.accelerator.current_accelerator(), torch.device("cuda"))
    image = torch.empty(2, 4, 8, 8, device="cuda", requires_grad=True)
    weight = torch.empty(4, 4, 3, 3, device="cuda")
    backend = torch._C._select_conv_backend(image, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    expect("the library for convolution", backend, torch._C._ConvBackend.Miopen)
    (gradient,) = torch.autograd.grad(image.sum(), image)
    expect("a gradient's device", gradient.device, image.device)
