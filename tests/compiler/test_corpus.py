"""A part of the corpus, one target a kernel. scripts/extended and benchmarks/machine_code.py run it all."""

import json
import statistics

import pytest
import triton
import triton.language as tl
from triton.language.extra import libdevice

import torchext
from support.corpus import TARGETS, direct, generated
from support.corpus.case import arithmetic, disassemble, float_modes
from support.kernels import machine_code
from support.tools import EXTENDED
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.lowering import emit_llvm_ir
from torchext.compiler.options import gpu_target
from torchext.compiler.slices import compile_ir

PART = {
    "axpy_unfused": "gfx90a",
    "swiglu": "gfx942",  # with allow_flush_denorm
    "clamp_half": "gfx1100",
    "clamp_bfloat": "gfx942",
    "embedding": "gfx950",
    "gelu": "gfx942",
    "softmax": "gfx90a",
    "cumulative_sum": "gfx1100",
    "matmul_fp16": "gfx950",
    "attention": "gfx942",
    "scatter_add": "gfx90a",
    "quantise_fnuz": "gfx942",
}
WRITTEN = {case.name: case for case in direct.cases()}


@pytest.fixture(scope="module", params=["part", "whole"] if EXTENDED else ["part"])
def corpus(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    generated.generate(directory, ["gelu", "layer_norm"] if request.param == "part" else None)
    if request.param == "whole":
        return [
            (case, target) for case in (*WRITTEN.values(), *generated.cases(directory)) for target in TARGETS
        ]
    return [
        *((WRITTEN[name], target) for name, target in PART.items()),
        *zip(generated.cases(directory), TARGETS, strict=False),
    ]


def launch_metadata(kernel):
    """Stock Triton's has been through JSON, and holds the compile's variables, which are in capitals."""
    fields = json.loads(json.dumps(kernel.metadata._asdict(), default=vars))
    return {name: value for name, value in fields.items() if name != "hash" and not name.isupper()}


def test_the_hook_serves_stock_tritons_machine_code_and_metadata(corpus, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")
    for case, target in corpus:
        stock = case.stock(target)
        with torchext.enable():
            served = triton.compile(case.src, target=gpu_target(target), options=dict(case.options))
        assert served.hash != stock.hash
        assert machine_code(served.kernel) == machine_code(stock.kernel), (case.name, target)
        assert launch_metadata(served) == launch_metadata(stock), (case.name, target)
        assert served.packed_metadata == stock.packed_metadata


@pytest.mark.clang
def test_clang_builds_it_with_tritons_float_modes_and_as_few_instructions(corpus):
    clang, ratios = choose_codegen("clang"), []
    is_old = clang.toolchain.major < 22
    for case, target in corpus:
        if is_old and target == "gfx950":
            continue
        source = emit_llvm_ir(case.recipe(), target)
        by_clang, by_triton = compile_ir(source, clang), compile_ir(source, choose_codegen("triton"))
        assert by_clang.producer.startswith("clang")
        if not (is_old and target == "gfx1100"):  # it sets bits there that later disassemblers refuse
            assert float_modes(by_clang.code) == float_modes(by_triton.code), (case.name, target)
        ratios.append(len(disassemble(by_clang.code)) / len(disassemble(by_triton.code)))
    assert statistics.geometric_mean(ratios) <= (1.1 if is_old else 1.03)


@pytest.mark.clang
@pytest.mark.parametrize("fusion", [True, False])
def test_clang_fuses_multiplies_and_adds_only_where_the_kernel_allows(fusion):
    case = direct.written(
        "", direct.axpy, "*fp32 *fp32 fp32 i32", options={"enable_fp_fusion": fusion}, BLOCK=256
    )
    built = compile_ir(emit_llvm_ir(case.recipe(), "gfx942"), choose_codegen("clang"))
    assert any("fma" in instruction for instruction in disassemble(built.code)) == fusion


@triton.jit
def logarithm(x):
    tl.store(x, tl.log(tl.load(x)))


@triton.jit
def power(x):
    tl.store(x, libdevice.pow(tl.load(x), tl.load(x + 1)))


@triton.jit(noinline=True)
def apart(value):
    return value * value + 1


@triton.jit
def calls(x):
    tl.store(x, apart(libdevice.lgamma(tl.load(x)) + libdevice.lgamma(tl.load(x + 1))))


def by_both(case):
    source = emit_llvm_ir(case.recipe(), "gfx942")
    return [compile_ir(source, choose_codegen(name)).code for name in ("clang", "triton")]


@pytest.mark.clang
@pytest.mark.parametrize("fusion", [True, False])
def test_both_generators_fuse_alike_inside_log_pow_and_tanh(fusion):
    options = {"enable_fp_fusion": fusion}
    for case in (
        direct.written("", logarithm, "*fp32", options=options),
        direct.written("", power, "*fp32", options=options),
        direct.written("", direct.gelu, "*fp32 *fp32 i32", options=options, BLOCK=256),
    ):
        by_clang, by_triton = map(arithmetic, by_both(case))
        if case.name == "logarithm" and choose_codegen("clang").toolchain.major < 22:
            by_clang["mul"] -= 1  # it scales a denormal by a power of two, where later ones use ldexp
        assert by_clang == by_triton != {}, case.name


@pytest.mark.clang
def test_library_functions_are_inlined_and_a_noinline_one_is_called():
    if choose_codegen("clang").toolchain.major < 22 and triton.__version__.startswith("3.7"):
        pytest.skip("clang 19 crashes on this Triton's noinline functions")
    for code in by_both(direct.written("", calls, "*fp64")):
        assert sum(instruction.startswith("s_swappc") for instruction in disassemble(code)) == 1
