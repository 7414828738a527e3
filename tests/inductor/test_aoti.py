"""AOTInductor's multi-arch bundles, from the point where it saves a kernel and asks for one."""

from pathlib import Path

import pytest

from support.inductor_node import on_node
from torchext import BuildError
from torchext.bundle import Bundle, CodeObject, Launch
from torchext.hooks.aoti import _misfits


def ask_for_bundles():
    import torch
    from torch._inductor.codecache import CudaKernelParamCache, get_cpp_wrapper_cubin_path_name

    import torchext

    def ask(archs):
        # As AotCodeCompiler does: it imports the function at the call, and passes these keywords.
        from torch._inductor.rocm_multiarch_utils import compile_multiarch_bundle_from_llvm_ir

        try:
            assert compile_multiarch_bundle_from_llvm_ir(
                llvm_ir_path=saved["asm"],
                output_bundle_path=saved[get_cpp_wrapper_cubin_path_name()],
                target_archs=archs,
            )
        except BuildError as error:
            return str(error)
        return Path(saved[get_cpp_wrapper_cubin_path_name()]).read_bytes()

    def crash(*_):
        raise BuildError("the code generator crashed")

    from torchext.compiler import ensuring

    torch._inductor.config.strict_static_triton_launcher = False
    settings = {"triton.store_cubin": True, "aot_inductor.emit_multi_arch_kernel": True}
    with torchext.enable(), torch._inductor.config.patch(settings):
        torch.compile(lambda x: x.sin())(torch.empty(64, device="cuda"))
        [saved] = CudaKernelParamCache.cache.values()
        answers = {"ir": Path(saved["asm"]).read_text(), "symbol": saved["mangled_name"]}
        answers |= {"fleet": ask(None), "other wave": ask(["gfx1100"])}
        ensuring._answer = crash
        return {**answers, "failed": ask(["gfx950"])}


@pytest.fixture(scope="module")
def answers():
    return on_node(ask_for_bundles, env={"PYTORCH_ROCM_ARCH": "gfx90a;gfx908"})


def test_kernel_is_saved_with_its_llvm_ir(answers):
    assert f"amdgpu_kernel void @{answers['symbol']}" in answers["ir"]


def test_bundle_has_a_slice_for_each_target_of_the_fleet_and_for_this_gpu(answers):
    slices = Bundle.from_bytes(answers["fleet"]).slices
    assert [CodeObject.parse(each.code).target for each in slices] == ["gfx908", "gfx90a", "gfx942"]
    assert {each.launch.symbol for each in slices} == {answers["symbol"]}


def test_target_that_needs_other_launch_values_is_refused_by_name(answers):
    assert "gfx1100: its wave size is 32, and the wrapper's is 64" in answers["other wave"]


def test_failed_target_is_an_error(answers):
    assert "could not be built for gfx950\n  the code generator crashed" in answers["failed"]


@pytest.mark.parametrize(
    ("needed", "given", "words"),
    [(1024, 4096, None), (4096, 1024, "it needs 4096 bytes of LDS"), (1024, 98304, "the GPU has 65536")],
)
def test_slice_may_get_more_lds_than_it_needs_if_its_gpu_has_it(needed, given, words):
    misfits = list(_misfits(Launch("k", 4, 64, needed), Launch("k", 4, 64, given), "gfx942"))
    assert [words in misfit for misfit in misfits] == ([True] if words else [])
