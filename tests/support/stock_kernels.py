"""Real code objects from stock Triton, and bundles laid out by hand, for tests of the loader."""

import functools
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from torchext.bundle import Bundle, Launch, Slice
from torchext.targets import TARGETS, TargetId

SIGNATURE = (("out", "*fp32"), ("x", "*fp32"), ("count", "i32"))
SCALARS = tuple(
    zip("pabcdefghijk", "*fp64 u1 i8 i16 i32 i64 u8 u64 fp16 bf16 fp32 fp64".split(), strict=True)  # noqa: SIM905
)


@triton.jit
def total(out, x, count):
    at = tl.arange(0, 1024)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, at < count, other=0.0), 0))


@triton.jit
def scalars(p, a, b, c, d, e, f, g, h, i, j, k):
    tl.store(p, k)


@functools.cache
def compiled(function, signature, processor):
    source = triton.compiler.ASTSource(function, dict(signature))
    return triton.compile(source, target=GPUTarget("hip", processor, TARGETS[processor].wave_size))


def stock_slice(target, function=total, signature=SIGNATURE):
    """Triton builds for bare processors only, so a target's settings are written into the ELF's flags."""
    target_id = TargetId.parse(target)
    kernel = compiled(function, signature, target_id.processor)
    code = bytearray(kernel.asm["hsaco"])
    for name, on in target_id.features:
        shift = {"xnack": 0, "sramecc": 2}[name]
        code[49] = code[49] & ~(3 << shift) | (2 + on) << shift
    facts = kernel.metadata
    launch = Launch(facts.name, facts.num_warps, facts.warp_size, facts.shared)
    return Slice(target, bytes(code), launch, f"triton {triton.__version__}", {"arch": facts.arch})


def stock_bundle(*targets, function=total, signature=SIGNATURE, **launch):
    slices = (stock_slice(target, function, signature) for target in targets)
    changed = tuple(replace(item, launch=replace(item.launch, **launch)) for item in slices)
    return Bundle(function.__name__, signature, changed)


def packed(entries):
    """A bundle with no padding and no checks, as another tool or a vandal might write it."""
    offset = 32 + sum(24 + len(name) for name, _ in entries)
    table = b""
    for name, content in entries:
        table += struct.pack("<QQQ", offset, len(content), len(name)) + name.encode()
        offset += len(content)
    head = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries))
    return head + table + b"".join(content for _, content in entries)


def run_bundler(bundler, directory, entries, *flags):
    inputs = [Path(directory, f"input{index}") for index in range(len(entries))]
    for path, (_, content) in zip(inputs, entries, strict=True):
        path.write_bytes(content)
    output = Path(directory, "bundled")
    targets = f"--targets={','.join(name for name, _ in entries)}"
    command = [
        bundler,
        "--type=o",
        targets,
        *(f"--input={path}" for path in inputs),
        f"--output={output}",
        *flags,
    ]
    subprocess.run(command, check=True)
    return output.read_bytes()
