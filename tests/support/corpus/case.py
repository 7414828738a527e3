import collections
import os
import re
import subprocess
from dataclasses import dataclass, field

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100")


@dataclass
class Case:
    """The arguments of one `triton.compile`."""

    kind: str
    name: str
    src: object
    options: dict = field(default_factory=dict)

    def stock(self, target):
        """Stock Triton's kernel. A device assert spells out its file's path, so that is made a bare name."""
        import triton

        from torchext.compiler.options import gpu_target

        function = self.src.fn
        function.file_name = os.path.basename(function.fn.__code__.co_filename)
        function.fn.__code__ = function.fn.__code__.replace(co_filename=function.file_name)
        return triton.compile(self.src, target=gpu_target(target), options=dict(self.options))

    def recipe(self, target=TARGETS[0]):
        from support.kernels import record

        return record(self.src, target, self.options)


def written(kind, fn, types, name=None, options=None, **constants):
    """`types` lists the run-time arguments. Pointers are aligned and under 2 GiB, as torch's usually are."""
    from triton.compiler import ASTSource

    given = iter(types.split())
    signature = {argument: "constexpr" if argument in constants else next(given) for argument in fn.arg_names}
    attributes = {
        (index,): [["tt.divisibility", 16], *([["tt.pointer_range", 32]] if type_.startswith("*") else [])]
        for index, type_ in enumerate(signature.values())
        if type_.startswith("*") or type_ == "i32"
    }
    return Case(kind, name or fn.__name__, ASTSource(fn, signature, constants, attributes), options or {})


def disassemble(code):
    """The instructions up to the last s_endpgm; padding follows it."""
    listing = _objdump(code, "--disassemble")
    instructions = re.findall(r"^\t(\w+.*?)\s*//", listing, re.MULTILINE)
    while instructions[-1].startswith(("s_nop", "s_code_end")):
        instructions.pop()
    return instructions


def arithmetic(code):
    """How many float additions, multiplications and fused ones there are, however they are encoded."""
    kinds = {"add": "add", "sub": "add", "mul": "mul", "fma": "fma"}
    counts = collections.Counter()
    for packed, name in re.findall(
        rf"\bv_(?:dual_|(pk_))?({'|'.join(kinds)})[a-z]*_f\d\d", " ".join(disassemble(code))
    ):
        counts[kinds[name]] += 2 if packed else 1
    return counts


def float_modes(code):
    """The rounding, denormal, clamping and IEEE modes in the kernel's descriptor."""
    listing = _objdump(code, "--disassemble-all", "--section=.rodata")
    modes = dict(re.findall(r"\.amdhsa_(float_\w+|dx10_clamp|ieee_mode|fp16_overflow) (\d+)", listing))
    assert "float_denorm_mode_32" in modes, listing
    return modes


def _objdump(code, *flags):
    from torchext.compiler.toolchain import find_tool

    command = [find_tool("llvm-objdump"), *flags, "-"]
    return subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()
