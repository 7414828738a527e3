import re
from dataclasses import replace

import pytest
import triton
import triton.language as tl
from triton._C.libtriton import llvm

from support.stock_kernels import SCALARS, SIGNATURE, compiled, scalars, stock_slice, total
from torchext.bundle import CodeObject, Launch, check_code_object
from torchext.compiler.options import backend_of
from torchext.errors import BuildError
from torchext.targets import TARGETS

POINTERS = (("out", "*fp32"), ("x", "*fp16"))


@triton.jit
def square(out, x):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


@pytest.mark.parametrize(
    ("function", "signature", "target"),
    [*((total, SIGNATURE, target) for target in TARGETS), (square, POINTERS, "gfx942")],
    ids=[*TARGETS, "square"],
)
def test_the_figures_equal_those_in_llvms_own_listing(function, signature, target):
    item = stock_slice(target, function, signature)
    listing = compiled(function, signature, target).asm["amdgcn"]
    parsed = CodeObject.parse(item.code)
    kernel = parsed.kernel(item.launch.symbol)

    def listed(label):
        return int(re.findall(rf"{label}\s*[:=]\s+(\d+)", listing)[-1])

    assert (parsed.target, parsed.version, parsed.undefined) == (target, 5, ())
    assert (kernel.vgprs, kernel.sgprs) == (listed(r"\.vgpr_count"), listed(r"\.sgpr_count"))
    assert (kernel.private_bytes, kernel.wave_size) == (listed("ScratchSize"), TARGETS[target].wave_size)
    assert len(parsed.text) >= listed("codeLenInByte")
    assert parsed.occupancy(replace(item.launch, lds=0)) == listed("Occupancy")
    check_code_object(item.code, item.launch, target, signature)


@pytest.mark.parametrize("target", TARGETS)
def test_registers_limit_occupancy_as_llvm_says(target):
    for last in (100, 170):
        text = f"""define amdgpu_kernel void @k() "amdgpu-flat-work-group-size"="1,64" {{
            call void asm sideeffect "", "~{{v{last}}},~{{s99}}"()
            ret void
        }}"""
        llvm.init_targets()
        backend = backend_of(target)
        listing = backend.make_amdgcn(text, {}, options := backend.parse_options({}))
        parsed = CodeObject.parse(backend.make_hsaco(listing, {}, options))
        waves = parsed.occupancy(Launch("k", 1, TARGETS[target].wave_size, 0))
        assert (parsed.target, waves) == (target, int(re.findall(r"Occupancy: (\d+)", listing)[-1]))


def test_lds_limits_occupancy_and_too_much_of_it_is_no_error():
    item = stock_slice("gfx942")
    waves = {
        lds: CodeObject.parse(item.code).occupancy(replace(item.launch, lds=lds))
        for lds in (16384, 65536, 65537)
    }
    assert waves == {16384: 4, 65536: 1, 65537: 0}
    check_code_object(item.code, replace(item.launch, lds=1 << 20), "gfx942", SIGNATURE)


def test_every_scalar_type_has_the_size_that_triton_gives_it():
    item = stock_slice("gfx942", scalars, SCALARS)
    check_code_object(item.code, item.launch, "gfx942", SCALARS)
    parameters = CodeObject.parse(item.code).kernels[0].parameters
    assert [parameter.size for parameter in parameters] == [8, 1, 1, 2, 4, 8, 1, 8, 2, 2, 4, 8, 8, 8]


@pytest.mark.parametrize(
    ("built", "launch", "signature", "words"),
    [
        ("gfx90a", {}, SIGNATURE, "its code is for gfx90a"),
        ("gfx942:sramecc+:xnack-", {}, SIGNATURE, r"its code is for gfx942:sramecc\+:xnack-"),
        ("gfx942", {"symbol": "other"}, None, r"no kernel named other\s+it has total"),
        ("gfx942", {"wave_size": 32}, None, "wave size is 64"),
        ("gfx942", {"warps": 8}, None, "allows 256 threads, and the launch has 512"),
        (
            "gfx942",
            {},
            (*SIGNATURE[:2], ("count", "i64")),
            "count is i64, and the code takes a value of 4 bytes",
        ),
        ("gfx942", {}, (("out", "i64"), *SIGNATURE[1:]), "out is i64, and the code takes a pointer"),
        ("gfx942", {}, SIGNATURE[:2], "no argument 3"),
        ("gfx942", {}, SIGNATURE * 2, "has 6 arguments, and the code takes 5"),
    ],
)
def test_a_mismatch_is_named(built, launch, signature, words):
    item = stock_slice(built)
    with pytest.raises(BuildError, match=words):
        check_code_object(item.code, replace(item.launch, **launch), "gfx942", signature)


def test_an_undefined_symbol_is_refused():
    item = stock_slice("gfx942")
    # The kernel's entry in .dynsym: a global, protected function. Its section index follows.
    at = item.code.index(b"\x12\x03", 64) + 2
    with pytest.raises(BuildError, match="uses total, which it does not define"):
        check_code_object(item.code[:at] + b"\0\0" + item.code[at + 2 :], item.launch, "gfx942")


def test_what_is_no_code_object_is_a_build_error():
    with pytest.raises(BuildError, match="not an ELF file for an AMD GPU"):
        check_code_object(b"clang: error", stock_slice("gfx942").launch, "gfx942")
