"""Machine code's results against eager's. All need a GPU, and only the last two a ROCm torch."""

import ctypes

import pytest

import torchext
from support.stock_kernels import stock_bundle
from torchext.doctor import selftest_checks
from torchext.doctor.selftest_cases import cases, run_fat_kernel
from torchext.loader import hip
from torchext.targets import TARGETS
from torchext.targets.installed import is_rocm_torch

pytestmark = pytest.mark.hip_device


@pytest.mark.parametrize("codegen", ["triton", pytest.param("clang", marks=pytest.mark.clang)])
@pytest.mark.parametrize("name", cases())
def test_a_fat_kernel_matches_eager_on_each_gpu(name, codegen):
    case, devices = cases()[name], hip.devices()
    archs = ["gfx90a", "gfx942", *(device.profile for device in devices)]
    kernel = torchext.compile_kernel(
        case.kernel, signature=case.signature, constexprs=case.constexprs, archs=archs, codegen=codegen
    )
    assert {item.producer.split()[0] for item in kernel.bundle.slices} == {codegen}
    for device in devices:
        with hip.on_device(device.index):
            case.check(run_fat_kernel(case, kernel))


def test_hip_itself_finds_its_slice_in_a_whole_bundle():
    """This is how AOTInductor's wrapper loads one."""
    library, data = ctypes.CDLL(hip.runtime().path), stock_bundle(*TARGETS).to_bytes()
    for device in hip.devices():
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with hip.on_device(device.index):
            assert library.hipModuleLoadData(ctypes.byref(module), data) == 0
            assert library.hipModuleGetFunction(ctypes.byref(function), module, b"total") == 0
            assert library.hipModuleUnload(module) == 0


@pytest.fixture
def rocm_torch():
    if not is_rocm_torch():
        pytest.skip("needs a ROCm build of torch")


def test_a_served_jit_kernel_matches_eager(rocm_torch):
    selftest_checks.check_hook(cases()["softmax"])


def test_the_backend_matches_eager(rocm_torch):
    selftest_checks.check_backend("cuda")
