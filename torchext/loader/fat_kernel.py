"""`FatKernel`: a compiled kernel that can be saved, loaded, and launched on each GPU of a fleet."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchext import files
from torchext.bundle import MAX_BYTES, Bundle, Signature, _shim
from torchext.errors import BundleError, UsageError
from torchext.files import is_taken
from torchext.loader import hip
from torchext.store.outputs import check_same_kind
from torchext.targets.installed import is_rocm_torch

_DTYPES = {
    **{
        f"{kind}{bits}": f"{name}{bits}"
        for kind, name in (("i", "int"), ("u", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "i1": "bool",
    "u1": "bool",
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
}

# A queued launch or a captured graph may outlive the FatKernel that made it, so no module is ever unloaded.
# Equal kernels share theirs.
_launchers: dict[bytes, _shim.Launcher] = {}


class FatKernel:
    """One kernel's slices. `kernel[grid](*arguments)` launches it on the current GPU and stream."""

    __iter__ = None  # or Python would iterate through `__getitem__` without end

    def __init__(self, bundle: Bundle, fuse: Callable[[Bundle], bytes] = Bundle.to_bytes) -> None:
        self.bundle, self._fuse = bundle, fuse

    @property
    def name(self) -> str:
        return self.bundle.name

    @property
    def targets(self) -> tuple[str, ...]:
        return self.bundle.targets

    @property
    def signature(self) -> Signature:
        """The name and Triton type of each argument that a launch takes. Constexprs are compiled in."""
        return self.bundle.signature

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}: {kind}" for name, kind in self.signature)
        return f"<FatKernel {self.name}({arguments}) for {', '.join(self.targets) or 'no target'}>"

    def __reduce__(self) -> tuple[type["FatKernel"], tuple[Bundle]]:
        return type(self), (self.bundle,)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FatKernel":
        """Reads a .hipfb file. No GPU is needed until the first launch."""
        try:
            with open(path, "rb") as file:
                oversized = os.fstat(file.fileno()).st_size > MAX_BYTES
                data = b"" if oversized else file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read {path}", evidence=[str(error)]) from None
        if oversized:
            raise BundleError(f"{path} is larger than a bundle may be, {MAX_BYTES} bytes")
        try:
            return cls(Bundle.from_bytes(data))
        except BundleError as error:
            raise BundleError(f"{path}: {error.message}", evidence=error.evidence, hint=error.hint) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .hipfb file, whole or not at all. It replaces only a fat kernel, with a warning."""
        data, destination = self._fuse(self.bundle), Path(os.path.realpath(path))
        try:
            if destination.exists() and not destination.is_file():
                raise OSError(0, "it is not a plain file")
            check_same_kind(path, "a fat kernel", FatKernel.load)
            old = FatKernel.load(path) if is_taken(path) else self
            with files.replacing(destination) as file:
                file.write(data)
        except OSError as error:
            raise UsageError(f"cannot write {path}", evidence=[error.strerror or str(error)]) from None
        if old.bundle != self.bundle:
            warnings.warn(
                f"{path} held {old.name} for {', '.join(old.targets)}, and is replaced", stacklevel=2
            )

    def __getitem__(self, grid: int | Sequence[int]) -> Callable[..., None]:
        """The function that launches `grid` programs.

        It takes the signature's arguments in order: a tensor, an address or None for a pointer, and a number
        otherwise. `stream=` takes a torch stream or a hipStream_t's address, in place of the current stream.
        """
        return functools.partial(self._launch, grid)

    def _launch(self, grid: object, *arguments: Any, stream: Any = None) -> None:
        launcher = self._launcher
        handle = _current_stream()() if stream is None else _stream_handle(stream)
        if not self._uses_scratch or not (size := launcher.scratch_needed(grid)):
            launcher.launch(grid, handle, 0, arguments)
        elif is_rocm_torch():
            import torch

            # Freed at once: torch hands the block only to later work on the same stream.
            scratch = torch.cuda.caching_allocator_alloc(size, stream=handle)
            try:
                launcher.launch(grid, handle, scratch, arguments)
            finally:
                torch.cuda.caching_allocator_delete(scratch)
        else:
            with hip.DeviceMemory(size) as memory:
                launcher.launch(grid, handle, memory.data_ptr(), arguments)

    @functools.cached_property
    def _uses_scratch(self) -> bool:
        return any(item.launch.scratch for item in self.bundle.slices)

    @functools.cached_property
    def _launcher(self) -> _shim.Launcher:
        if self.bundle.foreign:
            raise BundleError(
                f"{self.name} was bundled by another tool, and cannot be launched",
                evidence=["its bundle does not state its workgroup size, its dynamic LDS or its signature"],
                hint="build it with torchext.compile_kernel or torchext.compile_llvm_ir",
            )
        hip.bind_torchs_copy()
        data = self.bundle.to_bytes()
        dtypes = tuple(_dtype_name(kind) for _, kind in self.signature)
        return _launchers.setdefault(data, _shim.Launcher(data, dtypes))


def _dtype_name(kind: str) -> str:
    """The dtype of the tensors that a type such as `*fp16:16` takes, or "" if it does not say."""
    pointee = kind.partition(":")[0].removeprefix("*").removeprefix("k")  # "*k" points at constants
    return f"torch.{_DTYPES[pointee]}" if kind.startswith("*") and pointee in _DTYPES else ""


def _stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", None)
    handle = getattr(stream, "native_handle", stream) if handle is None else handle
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise UsageError(
            f"{stream!r} is not a stream", hint="give a torch.cuda.Stream, or a hipStream_t's address"
        )
    return handle


@functools.cache
def _current_stream() -> Callable[[], int]:
    """The function that gives torch's current stream, or HIP's default one where torch has no HIP."""
    if not is_rocm_torch():
        return lambda: 0
    import torch

    def native_handle() -> int:  # cheaper than making a torch.cuda.Stream for each launch
        return int(torch.accelerator.current_stream().native_handle)

    try:
        native_handle()
    except (AttributeError, RuntimeError):
        if not torch.cuda.is_available():
            return lambda: 0  # the loader says what is missing
        return lambda: torch.cuda.current_stream().cuda_stream
    return native_handle
