"""Triton's LLVM IR, rewritten with the same meaning for a clang whose LLVM is older."""

import re

from torchext.compiler.literals import FORMATS, NEW_LITERAL, respell_literal
from torchext.errors import BuildError

TRIPLE = "amdgcn-amd-amdhsa"
FLUSH = '"denormal-fp-math-f32"="preserve-sign"'  # how Triton writes allow_flush_denorm

_LITERAL = re.compile(rf"(?<![\w.$%@!#+-])(?:{NEW_LITERAL})(?![\w.])")
# Strings and comments are matched only to be passed over.
_TOKEN = re.compile(
    rf'"[^"]*"|;.*|(?<![\w.$%@!#-])(?P<type>{"|".join(FORMATS)})(?![\w.])|(?P<literal>{_LITERAL.pattern})'
)
_MAY_HOLD_LITERAL = re.compile(rf"^.*(?:{'|'.join(FORMATS)}).*$", re.MULTILINE)
_ARITHMETIC = re.compile(r"^(\s+%\S+ = f(?:add|sub|mul)) ", re.MULTILINE)
# A definition that is no kernel: all that comes before its attributes, and the rest of the line.
_FUNCTION = re.compile(
    r'^(define (?![^@\n]*amdgpu_kernel)[^@\n]*@(?:"[^"]*"|[^(\n]+)'
    r"\((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*\)"
    r"(?: (?:local_)?unnamed_addr)?(?: addrspace\(\d+\))?)(.*)",
    re.MULTILINE,
)
_VMCNT_0 = 0x0F70  # on gfx9: wait for every vector memory operation, and for no other counter
_FP_ENVIRONMENT = re.compile(r"denormal_fpenv\(([^)]*)\)")

# (first LLVM release that reads it, pattern, replacement). Each states a fact that only helps the
# optimiser, which has already run, or has an older spelling. `memory()` and `range()` must stay.
_SPELLINGS: tuple[tuple[int, str, str], ...] = (
    (23, r'"uniform-work-group-size"(?!=)', '"uniform-work-group-size"="true"'),
    # ROCm's clang 22 predates these two.
    (23, r" nocreateundeforpoison\b", ""),
    (23, r", dwarfAddressSpace: \d+", ""),
    # A buffer's size was 32 bits wide. One that may not fit stays as it is, for clang to refuse.
    (22, r"(make\.buffer\.rsrc.*, i16[^,]*, )i64( [12]?\d{1,9},|,)", r"\1i32\2"),
    (21, r" captures\(none\)", " nocapture"),
    (21, r" captures\([^()]*\)", ""),
    (21, r"(?:, )?\b(?:errnomem|target_mem\d*): \w+", ""),
    (20, r"\bicmp samesign ", "icmp "),
    (20, r" initializes\((?:\([^()]*\)(?:, )?)+\)", ""),
)


def respell(text: str, llvm_major: int, *, contract: bool) -> str:
    """`contract` allows fused multiply-adds. clang ignores -ffp-contract for IR, so the IR must say it."""
    text = re.sub(r'^target triple = ".*"$', f'target triple = "{TRIPLE}"', text, flags=re.MULTILINE)
    text = _MAY_HOLD_LITERAL.sub(lambda line: _respell_literals(line[0]), text)
    if llvm_major < 23:
        text = _FP_ENVIRONMENT.sub(_denormal_attributes, text)
    if llvm_major >= 22:
        text = with_wide_buffer_sizes(text)
    for first_release, pattern, replacement in _SPELLINGS:
        if llvm_major < first_release:
            text = re.sub(pattern, replacement, text)
    return _ARITHMETIC.sub(r"\1 contract ", text) if contract else text


def with_inlining(text: str) -> str:
    """Triton's back end first inlines each function that is not `noinline`. AMDGPU's does, if told to."""

    def marked(function: re.Match[str]) -> str:
        noinline = re.search(r"\bnoinline\b", attributes_of(function[2], text))
        return function[0] if noinline else f"{function[1]} alwaysinline{function[2]}"

    return _FUNCTION.sub(marked, text)


def attributes_of(trailer: str, text: str) -> str:
    """What follows a function's parameters, and the attribute groups that it names."""
    groups = [re.search(rf"^attributes {n} = .*", text, re.MULTILINE) for n in re.findall(r"#\d+", trailer)]
    return " ".join([trailer, *(group[0] for group in groups if group)])


def with_wide_buffer_sizes(text: str) -> str:
    """For IR from before LLVM 22, where a buffer's size was 32 bits wide. LLVM does not upgrade it."""
    call = r"^(\s*%([\w.]+) = .*make\.buffer\.rsrc.*, i16[^,]*, )i32 (?:noundef )?([^,]+),"
    text = re.sub(call, r"%size.of.\2 = zext i32 \3 to i64\n\1i64 %size.of.\2,", text, flags=re.MULTILINE)
    return re.sub(
        r"^(declare .*make\.buffer\.rsrc.*, i16[^,]*, )i32(?=[^,)]*,)", r"\1i64", text, flags=re.MULTILINE
    )


def has_async_copies(text: str) -> bool:
    return "@llvm.amdgcn.asyncmark(" in text


def with_plain_copies(text: str) -> str:
    """gfx950's asynchronous copies to LDS, for an LLVM that has no marks to wait on.

    The instructions are the same, and each wait is for all of them. That is exact where Triton waits for the
    latest mark, and otherwise gives up some overlap, so this is more than a spelling.
    """
    text = re.sub(r"^declare void @llvm\.amdgcn\.(?:wait\.)?asyncmark\(.*\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^.*call void @llvm\.amdgcn\.asyncmark\(.*\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"wait\.asyncmark\(i16 \d+\)", f"s.waitcnt(i32 {_VMCNT_0})", text)
    text = re.sub(r"(@llvm\.amdgcn\.[\w.]*load)\.async((?:\.to)?\.lds)", r"\1\2", text)
    declaration = "declare void @llvm.amdgcn.s.waitcnt("
    return text if declaration in text else f"{text}\n{declaration}i32 immarg)\n"


def _respell_literals(line: str) -> str:
    """A literal has the last type named before it: `fadd half %x, 1.0`, `phi float [ 1.0, %a ]`."""
    if not _LITERAL.search(line):
        return line
    type_name = None

    def visit(token: re.Match[str]) -> str:
        nonlocal type_name
        type_name = token["type"] or type_name
        if not token["literal"] or type_name is None:
            return token[0]
        try:
            return respell_literal(token["literal"], type_name)
        except ValueError as error:
            raise BuildError(
                f"cannot respell a {type_name} literal: {error}", evidence=[line.strip()]
            ) from None

    return _TOKEN.sub(visit, line)


def _denormal_attributes(match: re.Match[str]) -> str:
    """`denormal_fpenv(ieee, float: preservesign|ieee)` was two string attributes."""
    attributes = []
    for part in match[1].split(","):
        scope, _, modes = part.rpartition(":")
        modes = re.sub(r"(preserve|positive)", r"\1-", modes.strip()).replace("|", ",")
        attributes.append(f'"denormal-fp-math{"-f32" if scope else ""}"="{modes}"')
    return " ".join(attributes)
