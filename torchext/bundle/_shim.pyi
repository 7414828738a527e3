"""The C++ loader. Its errors are those of `torchext.errors`."""

from typing import Any, TypeAlias, final

_Signature: TypeAlias = tuple[tuple[str, str], ...]
_Launch: TypeAlias = tuple[str, int, int, int, int, int, bool]

MAX_BYTES: int

def read_bundle(data: bytes, /) -> tuple[str, _Signature, tuple[tuple[str, bytes, _Launch], ...], str | None]:
    """Name, signature, each (target, code, launch), and the notes: None in another tool's bundle."""

def read_code_object(code: bytes, /) -> tuple[int, int, bytes, bytes, bytes, tuple[str, ...]]:
    """The ELF's flags and ABI version, its .text and .comment, its packed metadata, its undefined symbols."""

def count_hidden_arguments(code: bytes, symbol: str, signature: _Signature, /) -> int:
    """BundleError if the signature does not fit the kernel; UsageError for a type that the loader lacks."""

def select_target(targets: tuple[str, ...], device: str, /) -> int | None:
    """The index of the target that fits the device's target ID best."""

def hip_runtime() -> tuple[str, int]:
    """The path of the HIP library, and its version number or 0."""

def hip_devices() -> tuple[tuple[int, str, str, int, dict[str, int]], ...]:
    """Each GPU's index, name, target ID, bytes of memory, and the fields of its profile."""

@final
class Launcher:
    def __new__(cls, data: bytes, dtypes: tuple[str, ...], /) -> Launcher:
        """`dtypes` names the torch dtype that each argument must have, or is "" for any."""

    def scratch_needed(self, grid: object, /) -> int:
        """The bytes of global scratch that this grid needs on the current GPU."""

    def launch(self, grid: object, stream: int, scratch: int, arguments: tuple[Any, ...], /) -> None: ...
