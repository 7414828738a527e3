"""Builds the fat kernel that add.c runs. It needs no GPU: python build_kernel.py add.hipfb mi250,mi300x"""

import sys

import triton
import triton.language as tl

import torchext


@triton.jit
def add(out, x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


if __name__ == "__main__":
    kernel = torchext.compile_kernel(
        add,
        signature={"out": "*fp32", "x": "*fp32", "y": "*fp32", "count": "i32"},
        constexprs={"BLOCK": 256},
        archs=sys.argv[2:] or None,
    )
    kernel.save(sys.argv[1])
    print(kernel)
