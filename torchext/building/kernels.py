"""Single kernels as fat kernels."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchext.bundle import Bundle
from torchext.compiler import ensuring
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.foreign_ir import ForeignIr
from torchext.compiler.from_ir import build_from_ir
from torchext.errors import BuildError
from torchext.inductor.fleet import fleet
from torchext.loader.fat_kernel import FatKernel
from torchext.store import Store
from torchext.targets import Archs, targets_of
from torchext.targets.installed import triton_root


def compile_kernel(
    fn: Any,
    *,
    signature: Mapping[str, str] | Sequence[str] | str,
    constexprs: Mapping[str, Any] | None = None,
    archs: Archs | None = None,
    options: Mapping[str, Any] | None = None,
    codegen: str | None = None,
) -> FatKernel:
    """Build a `@triton.jit` function for each target in `archs`.

    `signature` gives the type of each run-time argument, by name or in order: `*fp32`, `i32`. The suffix
    `:16` promises a multiple of 16, and `:2g` a tensor under 2 GiB. `options` are Triton's own.
    """
    targets, generator, store = targets_of(fleet(archs)), choose_codegen(codegen), Store.open()
    triton_root()
    from torchext.compiler.direct import request_for
    from torchext.compiler.frontend import recipe_of

    parts, lacking = [], list(targets)
    while lacking:  # one round, unless the kernel is one whose recipe holds for a single target
        request = request_for(fn, signature, constexprs or {}, options or {}, lacking[0])
        bundle = ensuring.look_up(request.identity.key, lacking, store, generator)
        if bundle is None or set(bundle.answered) != set(lacking):
            recipe = recipe_of(request)
            result = ensuring.ensure(recipe, filter(recipe.covers, lacking), store, generator)
            result.raise_failures()
            bundle = result.bundle
        if refusals := [(bundle.name, t, BuildError(why["message"])) for t, why in bundle.rejections.items()]:
            raise ensuring.build_error(list(refusals))
        parts.append(bundle)
        lacking = [target for target in lacking if target not in bundle.targets]
    return FatKernel(functools.reduce(Bundle.merge, parts), generator.fuse)


def compile_llvm_ir(
    path: str | os.PathLike[str],
    *,
    archs: Archs | None = None,
    lds: int | None = None,
    wave_size: int | None = None,
    codegen: str | None = None,
) -> FatKernel:
    """Build the one kernel in an LLVM IR file for each target in `archs`, or refuse and say why.

    IR does not hold the size of its dynamic LDS, and may not show the wave size that it was lowered for.
    `lds` and `wave_size` state them. Triton's own JSON file beside the IR does too.
    """
    targets, generator = targets_of(fleet(archs)), choose_codegen(codegen)
    source = ForeignIr.read(Path(path), wave_size=wave_size, lds=lds)
    return FatKernel(build_from_ir(source, targets, Store.open(), generator)[1].bundle, generator.fuse)
