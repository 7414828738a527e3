import math
import random
import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchext.compiler.literals import FORMATS, respell_literal
from torchext.compiler.respell import TRIPLE, respell
from torchext.compiler.toolchain import find_toolchain
from torchext.errors import BuildError
from torchext.processes import run_tool

WIDTHS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def value_of(bits, kind):
    if kind == "bfloat":
        return value_of(bits << 16, "float")
    return struct.unpack(
        {"half": "<e", "float": "<f", "double": "<d"}[kind], bits.to_bytes(WIDTHS[kind] // 8, "little")
    )[0]


def spellings(bits, kind):
    """Each way in which a new LLVM may write these bits."""
    value, sign = value_of(bits, kind), "-" if bits >> (WIDTHS[kind] - 1) else "+"
    yield f"f0x{bits:0{WIDTHS[kind] // 4}X}"
    if math.isinf(value):
        yield f"{sign}inf"
    elif math.isnan(value):
        quiet, payload = divmod(
            bits % (1 << FORMATS[kind].fraction_bits), 1 << (FORMATS[kind].fraction_bits - 1)
        )
        yield f"{sign}qnan" if not payload else f"{sign}{'' if quiet else 's'}nan(0x{payload:X})"
    else:
        yield f"{value:.{ {'half': 6, 'bfloat': 6, 'float': 8, 'double': 16}[kind] }e}"
        yield value.hex()


def bits_read_by_old_llvm(literal, kind):
    if kind in ("half", "bfloat"):
        assert literal[:3] == {"half": "0xH", "bfloat": "0xR"}[kind]
        return int(literal[3:], 16)
    double = int(literal, 16)
    if kind == "double":
        return double
    assert double % (1 << 29) == 0, "an old LLVM refuses a float that is not exact"
    if math.isnan(value_of(double, "double")):
        return (double >> 63) << 31 | 0xFF << 23 | (double >> 29) % (1 << 23)
    return int(np.float32(value_of(double, "double")).view(np.uint32))


def edge_cases(kind):
    form = FORMATS[kind]
    quiet, least_normal = 1 << (form.fraction_bits - 1), 1 << form.fraction_bits
    edges = [0, 1, least_normal - 1, least_normal, form.infinity - 1, form.infinity]
    edges += [form.infinity | payload for payload in (1, quiet, quiet | 0x3F, least_normal - 1)]
    return [sign | bits for sign in (0, form.sign) for bits in edges]


@pytest.mark.parametrize("kind", WIDTHS)
@given(data=st.data())
def test_every_literal_keeps_its_bits(kind, data):
    bits = data.draw(st.sampled_from(edge_cases(kind)) | st.integers(0, (1 << WIDTHS[kind]) - 1))
    for literal in spellings(bits, kind):
        assert bits_read_by_old_llvm(respell_literal(literal, kind), kind) == bits, literal


def test_a_decimal_is_rounded_once():
    # Just above the midpoint of two floats, but a double would round it onto the midpoint, and then down.
    assert (
        bits_read_by_old_llvm(respell_literal("1.00000005960464477539062500001", "float"), "float")
        == 0x3F800001
    )


@pytest.mark.clang
@pytest.mark.parametrize("kind", WIDTHS)
def test_clang_reads_the_bits_that_were_meant(kind):
    generator = random.Random(0)
    patterns = edge_cases(kind) + [generator.getrandbits(WIDTHS[kind]) for _ in range(300)]
    pairs = [(bits, literal) for bits in patterns for literal in spellings(bits, kind)]
    source = f'target triple = "{TRIPLE}"\n' + "".join(
        f"@g{index} = addrspace(1) constant {kind} {literal}\n" for index, (_, literal) in enumerate(pairs)
    )
    toolchain = find_toolchain()
    command = [
        toolchain.clang,
        "-target",
        TRIPLE,
        "-mcpu=gfx942",
        "-nogpulib",
        "-S",
        "-x",
        "ir",
        "-",
        "-o",
        "-",
    ]
    listing = run_tool(command, respell(source, toolchain.major, contract=False).encode(), "clang").decode()
    emitted = re.findall(r"^g\d+:\s+\.(?:short|long|quad)\s+(\w+)", listing, re.MULTILINE)
    assert [int(word, 0) for word in emitted] == [bits for bits, _ in pairs]


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("%a = fcmp olt half %x, -inf", "%a = fcmp olt half %x, 0xHFC00"),
        ("phi bfloat [ 1.0, %b1.5 ], [ +qnan, %inf ]", "phi bfloat [ 0xR3F80, %b1.5 ], [ 0xR7FC0, %inf ]"),
        ("fdiv <2 x half> %x, splat (half 5.0e-01)", "fdiv <2 x half> %x, splat (half 0xH3800)"),
        ("<half f0x3C00, half poison>", "<half 0xH3C00, half poison>"),
        ("call half @f.f32(float 2.0, half 2.0)", "call half @f.f32(float 0x4000000000000000, half 0xH4000)"),
        ("fpext half 1.0 to double", "fpext half 0xH3C00 to double"),
        ("fdiv double %half, 2.0", "fdiv double %half, 0x4000000000000000"),
        (
            'call float asm "v_mul $0, 0.5 ; half", "=v"() ; 1.0',
            'call float asm "v_mul $0, 0.5 ; half", "=v"() ; 1.0',
        ),
        ("store float 0x3FF0000000000000, ptr %p", "store float 0x3FF0000000000000, ptr %p"),
        ('target triple = "amdgpu9.42-amd-amdhsa"', f'target triple = "{TRIPLE}"'),
        ("{ nocreateundeforpoison memory(none) }", "{ memory(none) }"),
        (
            "{ denormal_fpenv(float: preservesign|ieee) }",
            '{ "denormal-fp-math-f32"="preserve-sign,ieee" }',
        ),
    ],
)
def test_only_literals_of_the_named_type_change(new, old):
    assert respell(new, 22, contract=False) == old


@pytest.mark.parametrize(("size", "spelt"), [("2147483646", "i32"), ("4294967296", "i64"), ("%n", "i64")])
def test_a_buffers_size_is_narrowed_only_where_it_fits(size, spelt):
    call = (
        "call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(ptr addrspace(1) %p, i16 0, {} {}, i32 0)"
    )
    assert respell(call.format("i64", size), 20, contract=False) == call.format(spelt, size)


def test_a_literal_of_the_wrong_width_is_refused():
    with pytest.raises(BuildError, match="does not have 32 bits"):
        respell("fadd float %x, f0x3C00", 22, contract=False)
