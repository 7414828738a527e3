"""Machine code's results against eager's. All need a GPU, and only the last two a ROCm torch."""

import pytest

import torchext
from torchext.runtime import hip, selftest_checks
from torchext.runtime.selftest_cases import cases, run_fat_kernel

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


@pytest.fixture
def rocm_torch():
    if not hip.torch_has_hip():
        pytest.skip("needs a ROCm build of torch")


def test_a_served_jit_kernel_matches_eager(rocm_torch):
    selftest_checks.check_hook(cases()["softmax"])


def test_the_backend_matches_eager(rocm_torch):
    selftest_checks.check_backend("cuda")
