"""The `CompiledKernel` that Triton's and Inductor's launchers take: made of a slice, or by stock Triton."""

import dis
import functools
import hashlib
import inspect
import json
import os
import sys
import types
from collections import UserDict, namedtuple
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton import knobs
from triton.compiler import compiler

from torchext.bundle import Slice
from torchext.compiler.options import backend_of, gpu_target
from torchext.compiler.recipe import Recipe
from torchext.compiler.request import KernelRequest
from torchext.errors import BuildError
from torchext.files import replacing
from torchext.job.journal import warn_once
from torchext.patching import MissingHookPoint, probing, require
from torchext.store import Store
from torchext.store.entry import RECIPES

_FILLED = {"metadata", "packed_metadata", "src", "hash", "name", "asm", "metadata_group", "kernel"}
_STAGES = ("source", "ttir", "glir", "ttgir", "llir", "amdgcn")
# Triton cuts a name at 150 characters, but Inductor looks for the whole one. A file's name may have 255.
_LONGEST_KEY, _LONGEST_FILE_NAME = 150, 249
_files: dict[tuple[str, str, str], str] = {}


class _Asm(dict[str, Any]):
    """`kernel.asm`. The code object is here; an earlier stage is lowered from the recipe on demand."""

    def __init__(self, known: dict[str, Any], key: str, target: str, store: Store) -> None:
        super().__init__(known)
        self._key, self._target = key, target
        self._store: Store | None = store

    def recipe(self) -> Recipe:
        data = (self._store or Store.open()).get(RECIPES, self._key)
        if data is None:
            raise BuildError(f"the recipe {self._key} is in no pack and no cache")
        return Recipe.from_bytes(data)

    def __missing__(self, stage: str) -> str:
        if stage not in _STAGES:
            raise KeyError(stage)
        with probing():
            from torchext.compiler.lowering import emit_stage

            self[stage] = text = emit_stage(self.recipe(), self._target, stage)
        return text

    def get(self, stage: str, default: Any = None) -> Any:
        try:
            return self[stage]
        except KeyError:
            return default

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": None}  # Inductor's compile workers send kernels to their parent


class _FileOnDemand(UserDict[str, str]):
    """`kernel.metadata_group`, where the launcher is Triton's, which loads from memory."""

    def __init__(self, directory: str, name: str, code: bytes) -> None:
        self._file = directory, name, code

    @functools.cached_property
    def data(self) -> dict[str, str]:  # type: ignore[override]
        return _as_file(*self._file)


@functools.lru_cache(maxsize=8)
def kernel_fields(constructor: Any) -> tuple[str, ...]:
    """The attributes that Triton's constructor sets, in order, or none if it cannot be skipped.

    It reads files and makes a class for each kernel, which would be most of a hit's cost. It must run
    if a library has wrapped it, or if it gives a value other than None to an attribute that we do not fill.
    """
    if getattr(constructor, "__globals__", None) is not vars(compiler):
        return ()
    code = list(dis.get_instructions(constructor))
    stored = {
        step.argval: (value.opname, value.argval) == ("LOAD_CONST", None)
        for value, step in zip(code, code[2:], strict=False)
        if step.opname == "STORE_ATTR"
    }
    return tuple(stored) if {name for name, is_blank in stored.items() if not is_blank} == _FILLED else ()


def compiled_kernel(request: KernelRequest, key: str, built: Slice, store: Store) -> Any:
    # Each slice has a directory of its own in Triton's cache, apart from those of stock compiles.
    name = hashlib.sha256(f"{key} {built.target} {built.producer}".encode()).hexdigest()
    metadata = {
        "hash": name,
        "target": gpu_target(built.target),
        "triton_version": triton.__version__,
        **vars(request.options),
        **built.metadata["triton"],
    }
    kind = compiler.CompiledKernel
    if fields := kernel_fields(kind.__init__):
        kernel = kind.__new__(kind)
        for field in fields:  # in Triton's order, so that launches find them as fast
            setattr(kernel, field, None)
        kernel.src, kernel.hash, kernel.name, kernel.kernel = request.src, name, metadata["name"], built.code
        kernel.metadata = _metadata_class(tuple(metadata))(**metadata)
        kernel.packed_metadata = backend_of(built.target).pack_metadata(kernel.metadata)
        file = (name, f"{request.src.name[:_LONGEST_FILE_NAME]}.hsaco", built.code)
        kernel.metadata_group = _as_file(*file) if _is_file_expected() else _FileOnDemand(*file)
        kernel.asm = {"hsaco": built.code}
    else:
        kernel = _constructed(request.src, metadata, built.code)
    kernel.asm = _Asm(kernel.asm, key, built.target, store)
    if kernel.kernel == built.code:  # a binary that a wrapper swapped in is not the recipe's
        kernel.recipe = kernel.asm.recipe
    return kernel


def _constructed(src: Any, metadata: dict[str, Any], code: bytes) -> Any:
    """Calls the constructor with files under Triton's own keys. AITER's wrapper swaps them by those keys."""
    files = {"hsaco": code, "json": json.dumps(metadata, default=vars).encode()}
    group = {}
    with ExitStack() as stack:
        for suffix, data in files.items():
            name = f"{src.name[:_LONGEST_FILE_NAME]}.{suffix}"
            if (path := _as_file(metadata["hash"], name, data).get(name)) is None:
                path = os.path.join(stack.enter_context(TemporaryDirectory(prefix="torchext-")), name)
                Path(path).write_bytes(data)
            group[f"{src.name[:_LONGEST_KEY]}.{suffix}"] = path
        return compiler.CompiledKernel(src, group, metadata["hash"])


@functools.cache
def _metadata_class(fields: tuple[str, ...]) -> Any:
    return namedtuple("KernelMetadata", sorted(fields))


def _is_file_expected() -> bool:
    """By Inductor, which finds it from the kernel's hash, or by another tool's cache manager."""
    frame: types.FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch._inductor."):
        frame = frame.f_back
    return bool(frame or knobs.cache.manager_class)


def _as_file(directory: str, name: str, code: bytes) -> dict[str, str]:
    """Inductor's static launcher loads from this file, and Triton never checks it. So each use does."""
    try:
        if (path := _files.get(place := (knobs.cache.dir, directory, name))) and _holds(path, code):
            return {name: path}
        manager = triton.runtime.cache.get_cache_manager(directory)
        path = manager.get_file(name)
        if path is None or not _holds(path, code):
            if knobs.cache.manager_class:
                path = manager.put(code, name)
            else:  # Triton's own `put` makes and removes a directory for each file
                with replacing(Path(path := os.path.join(manager.cache_dir, name))) as file:
                    file.write(code)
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


@functools.cache
def compile_function() -> tuple[Any, Any]:
    """Triton's function, under whatever other tools have wrapped around it, and an unpatched copy."""
    for module in (compiler, triton.compiler, triton):
        function = inspect.unwrap(require(module, "compile"))
        if getattr(function, "__globals__", None) is vars(compiler):
            require(module, "compile", ["src", "target", "options"])
            copy = types.FunctionType(function.__code__, vars(compiler), "compile", function.__defaults__)
            copy.__kwdefaults__ = function.__kwdefaults__
            return function, copy
    raise MissingHookPoint("another tool has replaced triton.compile")


def stock_compile(src: Any, target: str, options: Mapping[str, Any] | None) -> Any:
    return compile_function()[1](src, gpu_target(target), options)
