"""A slice, dressed as the `CompiledKernel` that Triton's and Inductor's own launchers take."""

import dis
import functools
import hashlib
import os
from collections import namedtuple
from typing import Any

import triton
from triton import knobs
from triton.compiler.compiler import AsmDict, CompiledKernel
from triton.runtime.cache import get_cache_manager

from torchext.bundle import Slice
from torchext.compiler.lowering import emit_stage
from torchext.compiler.options import backend_of, gpu_target
from torchext.compiler.recipe import Recipe
from torchext.compiler.request import Request
from torchext.errors import BuildError
from torchext.patching import MissingHookPoint
from torchext.runtime.stats import warn_once
from torchext.store import Store
from torchext.store.entry import RECIPES

_FILLED = {"metadata", "packed_metadata", "src", "hash", "name", "asm", "metadata_group", "kernel"}
_STAGES = ("source", "ttir", "glir", "ttgir", "llir", "amdgcn")
# Triton cuts a name at 150 characters, but Inductor looks for the whole one. A file's name may have 255.
_LONGEST_FILE_NAME = 249
_files: dict[tuple[str, str, str], str] = {}


class Stages(AsmDict):  # type: ignore[misc]
    """`kernel.asm`. The code object is here; an earlier stage is lowered from the recipe on demand."""

    def __init__(self, key: str, built: Slice, store: Store) -> None:
        super().__init__(hsaco=built.code)
        self._key, self._target = key, built.target
        self._store: Store | None = store

    def recipe(self) -> Recipe:
        data = (self._store or Store.open()).get(RECIPES, self._key)
        if data is None:
            raise BuildError(f"the recipe {self._key} is in no pack and no cache")
        return Recipe.from_bytes(data)

    def __missing__(self, stage: str) -> str:
        if stage not in _STAGES:
            raise KeyError(stage)
        self[stage] = text = emit_stage(self.recipe(), self._target, stage)
        return text

    def get(self, stage: str, default: Any = None) -> Any:
        try:
            return self[stage]
        except KeyError:
            return default

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": None}  # Inductor's compile workers send kernels to their parent


@functools.cache
def kernel_fields() -> tuple[str, ...]:
    """The attributes that Triton's constructor sets, in order. Those that we do not fill start as None.

    That constructor reads files and makes a class for each kernel, which would be most of a hit's cost.
    """
    code = list(dis.get_instructions(CompiledKernel.__init__))
    stored = {
        step.argval: (value.opname, value.argval) == ("LOAD_CONST", None)
        for value, step in zip(code, code[2:], strict=False)
        if step.opname == "STORE_ATTR"
    }
    if (filled := {name for name, is_blank in stored.items() if not is_blank}) != _FILLED:
        raise MissingHookPoint(
            f"CompiledKernel differs in {', '.join(sorted(filled ^ _FILLED))} in this release"
        )
    return tuple(stored)


def compiled_kernel(request: Request, key: str, built: Slice, store: Store) -> Any:
    # Each slice has a directory of its own in Triton's cache, apart from those of stock compiles.
    name = hashlib.sha256(f"{key} {built.target} {built.producer}".encode()).hexdigest()
    metadata = {
        "hash": name,
        "target": gpu_target(built.target),
        "triton_version": triton.__version__,
        **vars(request.options),
        **built.metadata["triton"],
    }
    kernel = CompiledKernel.__new__(CompiledKernel)
    for field in kernel_fields():  # in Triton's order, so that launches find them as fast
        setattr(kernel, field, None)
    kernel.src, kernel.hash, kernel.name, kernel.kernel = request.src, name, metadata["name"], built.code
    kernel.metadata = _metadata_class(tuple(metadata))(**metadata)
    kernel.packed_metadata = backend_of(built.target).pack_metadata(kernel.metadata)
    kernel.metadata_group = _as_file(name, f"{request.src.name[:_LONGEST_FILE_NAME]}.hsaco", built.code)
    kernel.asm = Stages(key, built, store)
    kernel.recipe = kernel.asm.recipe
    return kernel


@functools.cache
def _metadata_class(fields: tuple[str, ...]) -> Any:
    return namedtuple("KernelMetadata", sorted(fields))


def _as_file(directory: str, name: str, code: bytes) -> dict[str, str]:
    """Inductor's static launcher loads from this file, and Triton never checks it. So each hit does."""
    if (path := _files.get(place := (knobs.cache.dir, directory, name))) and _holds(path, code):
        return {name: path}
    try:
        manager = get_cache_manager(directory)
        path = manager.get_file(name)
        if path is None or not _holds(path, code):
            path = manager.put(code, name)
    except Exception as error:  # the manager may be another tool's, with errors of its own
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else repr(error)
        warn_once(f"Triton's cache cannot be written ({cause}), so Inductor may use its slower launcher")
        return {}
    _files[place] = path
    return {name: path}


def _holds(path: str, code: bytes) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(len(code) + 1) == code
    except OSError:
        return False
