"""One LLVM IR file, built for several targets. Its caller has nothing else to lower from."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from torchext.bundle import Bundle, Slice
from torchext.compiler import ensuring
from torchext.compiler.codegen import Codegen
from torchext.compiler.foreign_ir import ForeignIr
from torchext.compiler.llvm_ir import LlvmIr
from torchext.compiler.pool import LocalPool
from torchext.compiler.recipe import Identity
from torchext.compiler.respell import FLUSH, with_wide_buffer_sizes
from torchext.errors import BuildError, TorchextError
from torchext.processes import usable_cores
from torchext.store import Store
from torchext.targets.installed import triton_identity


def build_from_ir(
    source: ForeignIr, targets: Sequence[str], store: Store, codegen: Codegen
) -> tuple[str, ensuring.KernelResult]:
    """The kernel's key, and its slices."""
    retargeted = source.for_targets(tuple(targets))
    digest = hashlib.sha256(repr(source).encode()).hexdigest()
    key = Identity(source.symbol, triton_identity(), f"llvm:{digest}", {}, {}, {}).key
    with store.cache.lock(f"build {key}"):
        found = ensuring.look_up(key, targets, store, codegen, {"allow_flush_denorm": FLUSH in source.text})
        found = found or Bundle(source.symbol, source.signature, ())
        lacking = [each for each in retargeted if each.target not in found.targets]
        built = Bundle(source.symbol, source.signature, _compile_all(lacking, codegen))
        if lacking:
            ensuring.add_to_cache(key, built, store, codegen)
    return key, ensuring.KernelResult(found.merge(built), built.targets)


def _compile_all(sources: list[LlvmIr], codegen: Codegen) -> tuple[Slice, ...]:
    def one(source: LlvmIr) -> Slice:
        try:
            if codegen.toolchain:  # it is a process of its own already
                try:
                    return _compile(source, Codegen("clang", codegen.toolchain))
                except BuildError:
                    if codegen.name == "clang":
                        raise
            return pool.call(_compile, replace(source, text=with_wide_buffer_sizes(source.text)), codegen)
        except TorchextError as error:
            raise ensuring.build_error(
                [(source.launch.symbol, source.target, _explained(error, source))]
            ) from None

    with closing(LocalPool(usable_cores())) as pool, ThreadPoolExecutor(pool.count) as threads:
        return tuple(threads.map(one, sources))


def _compile(source: LlvmIr, codegen: Codegen) -> Slice:
    from torchext.compiler.slices import compile_ir

    return compile_ir(source, codegen)


def _explained(error: TorchextError, source: LlvmIr) -> TorchextError:
    if not any("Cannot select" in line or "not supported on subtarget" in line for line in error.evidence):
        return error
    return BuildError(
        f"it uses an intrinsic that {source.target} lacks",
        evidence=error.evidence,
        hint="build from the kernel's Python, which is lowered again for each target",
    )
