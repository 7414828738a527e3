"""Triton's stages after the front end, run for one target with no file written."""

import base64
import functools
import inspect
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from triton._C.libtriton import amd, llvm
from triton.backends.compiler import Language

from torchext.bundle import Launch
from torchext.compiler.llvm_ir import LlvmIr
from torchext.compiler.options import backend_of, gpu_target, resolve_options
from torchext.compiler.recipe import Recipe
from torchext.compiler.respell import FLUSH
from torchext.compiler.trace import parse_module
from torchext.compiler.variables import variables_set_to
from torchext.errors import BuildError
from torchext.files import memory_file
from torchext.targets.installed import triton_identity

_PROBE = """define amdgpu_kernel void @probe(ptr addrspace(1) %out, float %x) {} {{
  %y = call float @llvm.log.f32(float %x)
  store float %y, ptr addrspace(1) %out
  ret void
}}
declare float @llvm.log.f32(float)
"""


def emit_llvm_ir(recipe: Recipe, target: str) -> LlvmIr:
    with _pipeline(recipe, target) as pipeline:
        text = pipeline.run(parse_module(recipe.sources[target], target), last="llir")
    # Triton names the kernel in the next stage, which clang may take over.
    (symbol,) = re.findall(r"^define [^@\n]*amdgpu_kernel void @(\w+)", text, re.MULTILINE)
    found = {**pipeline.findings(), "name": symbol}
    launch = Launch(
        symbol,
        warps=pipeline.metadata["num_warps"],
        wave_size=pipeline.metadata["warp_size"],
        lds=found["shared"],
        scratch=found.get("global_scratch_size") or 0,
        scratch_align=found.get("global_scratch_align") or 1,
        cooperative=pipeline.metadata["launch_cooperative_grid"],
    )
    return LlvmIr(text, target, launch, recipe.signature, recipe.identity.options, found)


def emit_stage(recipe: Recipe, target: str, stage: str) -> str:
    """The text that stock Triton keeps as `asm[stage]`. KeyError if it has no such stage."""
    if stage == "source":
        return recipe.sources[target]
    with _pipeline(recipe, target) as pipeline:
        if stage not in pipeline.stages:
            raise KeyError(stage)
        return str(pipeline.run(parse_module(recipe.sources[target], target), last=stage))


def emit_code_object(source: LlvmIr) -> bytes:
    """Machine code from Triton's own LLVM."""
    llvm.init_targets()
    code: bytes = _Pipeline(source.target, source.options, {}, "triton").run(source.text, after="llir")
    return code


@functools.cache
def target_features(target: str) -> tuple[str, ...]:
    """The features that Triton's `make_amdgcn` gives its LLVM. Before 3.9 it turns off true 16-bit code."""
    mentions = inspect.getsource(inspect.getmodule(backend_of(target)))  # type: ignore[arg-type]
    return ("-real-true16",) if target.startswith("gfx11") and "-real-true16" in mentions else ()


@functools.cache
def flushes_denormals() -> bool:
    """Does `allow_flush_denorm` do anything? Triton 3.8 writes it as an attribute that its LLVM ignores."""
    return _probe(FLUSH) != _probe()


@functools.cache
def fuses_expansions() -> bool:
    """Does fusion reach the multiplies and adds that LLVM itself makes of `log` or `exp`? Not from 3.9."""
    return _probe(fusion=True) != _probe()


@functools.cache
def _probe(attribute: str = "", fusion: bool = False) -> str:
    llvm.init_targets()
    pipeline = _Pipeline("gfx942", {"enable_fp_fusion": fusion}, {}, "triton")
    return str(pipeline.run(_PROBE.format(attribute), after="llir", last="amdgcn"))


def link(relocatable: bytes) -> bytes:
    """A loadable code object, from the lld inside Triton: the toolchain then needs no linker."""
    with tempfile.TemporaryDirectory(prefix="torchext-") as directory:
        given, linked = Path(directory, "kernel.o"), Path(directory, "kernel.hsaco")
        given.write_bytes(relocatable)
        amd.link_hsaco(str(given), str(linked))
        return linked.read_bytes()


class _Pipeline:
    def __init__(
        self, target: str, options: Mapping[str, Any], libraries: Mapping[str, str], language: str
    ) -> None:
        resolved = resolve_options(options, target, libraries)
        self.stages: dict[str, Any] = {}
        backend_of(target).add_stages(self.stages, resolved, Language[language.upper()])
        self._given = {"target": gpu_target(target), **vars(resolved)}
        self.metadata = dict(self._given)

    def run(self, module: Any, *, after: str | None = None, last: str | None = None) -> Any:
        names = list(self.stages)
        for name in names[names.index(after) + 1 if after else 0 : names.index(last) + 1 if last else None]:
            module = self.stages[name](module, self.metadata)
        return module

    def findings(self) -> dict[str, Any]:
        """What the stages added to the metadata or changed in it."""
        found = {k: v for k, v in self.metadata.items() if k not in self._given or self._given[k] != v}
        return dict(json.loads(json.dumps(found, default=vars)))


@contextmanager
def _pipeline(recipe: Recipe, target: str) -> Iterator[_Pipeline]:
    if recipe.identity.triton != triton_identity():
        raise BuildError(
            f"it was recorded with Triton {recipe.identity.triton}, and this is {triton_identity()}"
        )
    with ExitStack() as stack:
        stack.enter_context(variables_set_to(recipe.identity.variables))
        libraries = {
            name: str(stack.enter_context(memory_file(base64.b64decode(encoded))))
            for name, encoded in recipe.libraries.items()
        }
        yield _Pipeline(target, recipe.identity.options, libraries, recipe.language)
