"""Small kernels for tests of the compiler and the hook, and ways to ask Triton for them."""

import importlib.util
import itertools
import sys
import textwrap

import triton
import triton.language as tl
from triton.compiler import ASTSource

from torchext.bundle import CodeObject
from torchext.compiler.frontend import recipe_of
from torchext.compiler.options import gpu_target
from torchext.compiler.request import KernelRequest

_modules = itertools.count()


@triton.jit
def scale(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 1024, "the block is too large")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) * 0.044715 + 1, i < n)


@triton.jit
def square(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


def source(fn=scale, pointer="*fp32", **constants):
    constants = {"BLOCK": 64, **constants} if "BLOCK" in fn.arg_names else constants
    signature = {name: "constexpr" if name in constants else "i32" for name in fn.arg_names}
    return ASTSource(fn, {**signature, "x": pointer}, constants)


def compile_for(target, src=None, **options):
    return triton.compile(src or source(), target=gpu_target(target), options=options)


def machine_code(code):
    return CodeObject.parse(code).text


def load(directory, text, name="kernels"):
    """A module of Triton code, from a file of its own."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}.py"
    path.write_text("import triton\nimport triton.language as tl\n" + textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(f"{name}_{next(_modules)}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def record(src, target, options):
    """The recipe for `triton.compile(src, target, options)`."""
    return recipe_of(KernelRequest(src, target, options))
