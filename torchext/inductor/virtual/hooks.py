"""Patch group: torch's C++ sees a device, and sees MIOpen rather than cuDNN.

Autograd needs a device guard and a primary context. ATen asks the same hooks which library runs
convolution and batch norm, so with ROCm's answers every build of torch makes ROCm's choice.
"""

import ctypes
import re

import torch

from torchext.inductor.virtual import native
from torchext.inductor.virtual.checks import expect
from torchext.patching import MissingHookPoint, Patches, require
from torchext.targets import Profile

_CUDA = 1  # c10::DeviceType
_GUARD_METHODS = 64  # more than DeviceGuardImplInterface has
_VTABLE_PREFIX = 2  # the offset to the object's top and its type info precede the methods

_DEVICE = {"init": 0, "isBuilt": 1, "isAvailable": 1, "hasPrimaryContext": 1, "hasCUDA": 1, "isPinnedPtr": 0}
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


def _hook_methods() -> list[str]:
    """Read from the headers that ship with torch, since the order changes between releases."""
    directory = native.torch_directory() / "include/ATen/detail"
    try:
        headers = [(directory / f"{name}HooksInterface.h").read_text() for name in ("Accelerator", "CUDA")]
    except OSError as error:
        raise MissingHookPoint(
            "torch's headers are missing", evidence=[str(error)], hint="keep torch/include in the image"
        ) from None
    return [name for header in headers for name in virtual_methods(header, rocm=native.is_rocm_build())]


def _call(library: str, symbol: str) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_void_p)(native.torch_symbol(library, symbol))())


def _answer_hooks(patches: Patches) -> None:
    constants = {
        **_DEVICE,
        **({} if native.is_rocm_build() else _LIBRARIES),
        "getPinnedMemoryAllocator": _call("libc10.so", "_ZN3c1015GetCPUAllocatorEv"),
    }
    answers = {name: native.constant_function(value) for name, value in constants.items()}
    # Called in a method's place, this takes `this` for its seed. No number is ever drawn from the result.
    answers["getNewGenerator"] = native.torch_symbol("libtorch_cpu.so", "_ZN2at6detail18createCPUGeneratorEm")
    methods = _hook_methods()
    expect("the list of unknown device hooks", sorted(set(answers) - set(methods)), [])
    hooks = _call("libtorch_cpu.so", "_ZN2at6detail12getCUDAHooksEv")
    prefix = _VTABLE_PREFIX * native.POINTER_SIZE
    table_type = ctypes.c_void_p * (_VTABLE_PREFIX + len(methods))
    table = table_type(*table_type.from_address(ctypes.c_size_t.from_address(hooks).value - prefix))
    for name, function in answers.items():
        table[_VTABLE_PREFIX + methods.index(name)] = function
    native.set_pointer(patches, hooks, (ctypes.c_void_p * len(methods)).from_buffer(table, prefix))


def _replace_guard(patches: Patches) -> None:
    """torch swaps a guard that counts no device for a stand-in of its own, so show it such a guard."""
    table = (ctypes.c_void_p * _GUARD_METHODS)(*[native.constant_function(0)] * _GUARD_METHODS)
    guard = ctypes.pointer(ctypes.cast(table, ctypes.c_void_p))
    registry = native.torch_symbol("libc10.so", "_ZN3c104impl26device_guard_impl_registryE")
    native.set_pointer(patches, registry + _CUDA * native.POINTER_SIZE, guard)
    require(torch._C, "_ensureCUDADeviceGuardSet")()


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
