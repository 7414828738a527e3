"""The pipeline for one slice: recipe -> LLVM IR -> code object, checked."""

from dataclasses import replace

from torchext.bundle import Slice, check_code_object
from torchext.compiler import lowering
from torchext.compiler.codegen import Codegen, embedded_producer
from torchext.compiler.llvm_ir import LlvmIr
from torchext.compiler.pressure import Pressure
from torchext.compiler.recipe import Recipe
from torchext.compiler.respell import FLUSH, has_async_copies, respell, with_inlining, with_plain_copies
from torchext.compiler.toolchain import Toolchain
from torchext.errors import BuildError
from torchext.targets.installed import triton_version


def build_slice(recipe: Recipe, target: str, codegen: Codegen) -> Slice:
    return compile_ir(lowering.emit_llvm_ir(recipe, target), codegen)


def compile_ir(source: LlvmIr, codegen: Codegen) -> Slice:
    if codegen.toolchain is None:
        return _by_triton(source)
    if codegen.name == "clang":
        return _by_clang_alone(source, codegen.toolchain)
    try:
        return _better(_by_clang(source, codegen.toolchain), source)
    except BuildError as error:
        reason = " ".join(error.evidence[:2]) or error.message
        return _noted(_by_triton(source), f"{codegen.producer} cannot build it: {reason}")


def _by_clang_alone(source: LlvmIr, toolchain: Toolchain) -> Slice:
    try:
        try:
            return _by_clang(source, toolchain)
        except BuildError:
            if source.target != "gfx950" or not has_async_copies(source.text):
                raise
        built = _by_clang(replace(source, text=with_plain_copies(source.text)), toolchain)
        return _noted(built, "it lacks Triton's asynchronous copies, so each wait is for all of them")
    except BuildError as error:
        raise BuildError(
            f"{toolchain.producer} cannot build the LLVM IR of Triton {triton_version()}",
            evidence=[error.message, *error.evidence],
            hint="use a newer clang, or --codegen auto, which leaves such slices to Triton's own LLVM",
        ) from None


def _by_triton(source: LlvmIr) -> Slice:
    return _checked(lowering.emit_code_object(source), source, embedded_producer())


def _by_clang(source: LlvmIr, toolchain: Toolchain) -> Slice:
    """clang is told whatever Triton's back end would do to the same IR, so that both compute the same."""
    fusion = source.options["enable_fp_fusion"]
    ignores_flush = FLUSH in source.text and not lowering.flushes_denormals()
    text = source.text.replace(FLUSH, '"denormal-fp-math-f32"="ieee"') if ignores_flush else source.text
    text = respell(with_inlining(text), toolchain.major, contract=fusion)
    features = lowering.target_features(source.target)
    relocatable = toolchain.compile(text, source.target, features, fusion and lowering.fuses_expansions())
    built = _checked(lowering.link(relocatable), source, toolchain.producer)
    return replace(built, metadata={**built.metadata, "keeps_denormals": True}) if ignores_flush else built


def _checked(code: bytes, source: LlvmIr, producer: str) -> Slice:
    check_code_object(code, source.launch, source.target, source.signature)
    return Slice(source.target, code, source.launch, producer, {"triton": dict(source.metadata)})


def _better(by_clang: Slice, source: LlvmIr) -> Slice:
    """Where clang's slice spills or its registers limit occupancy, Triton's LLVM gets a try too."""
    ours = Pressure.of(by_clang)
    if not ours.spilt and not ours.limited_by_registers:
        return by_clang
    by_triton = _by_triton(source)
    if shortfall := ours.shortfall(Pressure.of(by_triton)):
        return _noted(by_triton, f"{by_clang.producer} {shortfall}")
    return by_clang


def _noted(built: Slice, note: str) -> Slice:
    return replace(built, metadata={**built.metadata, "note": note})
