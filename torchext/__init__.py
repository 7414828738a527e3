"""Compile a PyTorch workload's Triton kernels once for every AMD GPU in a fleet.

Importing this package patches nothing and imports neither torch nor Triton: each name loads its
module when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchext.building.kernels import compile_kernel as compile_kernel
    from torchext.building.kernels import compile_llvm_ir as compile_llvm_ir
    from torchext.building.prebuild import prebuild as prebuild
    from torchext.errors import BuildError as BuildError
    from torchext.errors import StrictMiss as StrictMiss
    from torchext.errors import TorchextError as TorchextError
    from torchext.errors import UnsupportedError as UnsupportedError
    from torchext.errors import UsageError as UsageError
    from torchext.hooks.enabling import enable as enable
    from torchext.job.queue import wait as wait
    from torchext.job.stats import stats as stats
    from torchext.loader.fat_kernel import FatKernel as FatKernel

__version__ = "0.1.0"

_HOMES = {
    "BuildError": "errors",
    "FatKernel": "loader.fat_kernel",
    "StrictMiss": "errors",
    "TorchextError": "errors",
    "UnsupportedError": "errors",
    "UsageError": "errors",
    "compile_kernel": "building.kernels",
    "compile_llvm_ir": "building.kernels",
    "enable": "hooks.enabling",
    "prebuild": "building.prebuild",
    "stats": "job.stats",
    "wait": "job.queue",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
