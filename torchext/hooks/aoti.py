"""AOTInductor's `emit_multi_arch_kernel`, with each slice lowered for its own target.

Torch's bundler compiles one target's LLVM IR for all the others, unoptimised, and leaves out a
target that fails. It is asked for a bundle by the path of that IR, so each saved kernel is noted
under that path.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchext import needs
from torchext.errors import BuildError
from torchext.hooks import triton_hook
from torchext.inductor.fleet import fleet
from torchext.needs import private
from torchext.patching import Patches
from torchext.targets import TARGETS, targets_of

if TYPE_CHECKING:
    from torchext.bundle import Launch


def patch(patches: Patches) -> None:
    kernels: dict[str, Any] = {}

    def bundling(original: Any) -> Any:
        def bundle(llvm_ir_path: str, output_bundle_path: str, target_archs: Any = None) -> bool:
            if llvm_ir_path not in kernels:  # compiled before the hook was enabled
                return bool(original(llvm_ir_path, output_bundle_path, target_archs))
            data = multiarch_bundle(kernels[llvm_ir_path], targets_of(fleet(target_archs)))
            Path(output_bundle_path).write_bytes(data)
            return True

        return bundle

    def noting(original: Any) -> Any:
        def save_gpu_kernel(tuner: Any, stream: Any, launcher: Any, *args: Any, **kwargs: Any) -> None:
            original(tuner, stream, launcher, *args, **kwargs)
            wanted = private("_inductor.config").aot_inductor.emit_multi_arch_kernel
            if not (wanted and hasattr(launcher.bin, "recipe") and needs.AOTI_BUNDLES.is_available()):
                return
            if not kernels:
                name = "compile_multiarch_bundle_from_llvm_ir"
                attached.wrap(private("_inductor.rocm_multiarch_utils"), name, bundling)
            saved = private("_inductor.codecache").CudaKernelParamCache.get(
                tuner.inductor_meta["kernel_name"]
            )
            kernels[saved["asm"]] = launcher.bin

        return save_gpu_kernel

    attached = Patches()
    patches.on_undo(attached.undo)
    autotuner = private("_inductor.runtime.triton_heuristics").CachingAutotuner
    patches.wrap(autotuner, "save_gpu_kernel", noting)


def multiarch_bundle(kernel: Any, targets: Sequence[str]) -> bytes:
    """The bundle of a kernel that the hook served, if the wrapper written for it can launch every slice."""
    from torchext.compiler.codegen import choose_codegen
    from torchext.compiler.ensuring import ensure

    server, recipe, own = triton_hook.active(), kernel.recipe(), kernel.metadata.target.arch
    assert server is not None
    wanted = list(dict.fromkeys([own, *targets]))
    result = ensure(recipe, wanted, server.store, codegen := choose_codegen())
    result.raise_failures()
    launches = {piece.target: piece.launch for piece in result.bundle.slices}
    problems = []
    for target in wanted:
        if target not in launches:
            problems.append(f"{target}: Triton refuses it: {result.bundle.rejections[target]['message']}")
        elif own in launches:
            problems += (f"{target}: {why}" for why in _misfits(launches[target], launches[own], target))
    if problems:
        raise BuildError(
            f"AOTInductor's wrapper for {own} cannot run {recipe.name} on every target",
            evidence=problems,
            hint="leave those targets out of TORCHEXT_ARCHS, and export a package on each of them",
        )
    return codegen.fuse(result.bundle)


def _misfits(needed: "Launch", given: "Launch", target: str) -> Iterator[str]:
    for what, field in (("wave size", "wave_size"), ("number of warps", "warps"), ("symbol", "symbol")):
        if getattr(needed, field) != getattr(given, field):
            yield f"its {what} is {getattr(needed, field)}, and the wrapper's is {getattr(given, field)}"
    # A slice runs with more memory than it needs, as long as the GPU has that much.
    for what, field in (("LDS", "lds"), ("scratch", "scratch")):
        if (needs := getattr(needed, field)) > (gets := getattr(given, field)):
            yield f"it needs {needs} bytes of {what}, and the wrapper gives {gets}"
    if target in TARGETS and given.lds > TARGETS[target].lds:
        yield f"the wrapper asks for {given.lds} bytes of LDS, and the GPU has {TARGETS[target].lds}"
