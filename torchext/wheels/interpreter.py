"""The Python that a wheel is for, asked in a child process."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchext.errors import BuildError, TorchextError, UnsupportedError, UsageError
from torchext.processes import Child

_DESCRIBE = """
import importlib.util, platform, sysconfig
if importlib.util.find_spec("torch") is None:
    answer(None)
import torch
answer({
    "python": "%d.%d" % sys.version_info[:2],
    "abi": "cp%d%d" % sys.version_info[:2] + ("t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""),
    "platform": sys.platform + "_" + platform.machine(),
    "torch": str(torch.__version__),
    "cuda": torch.version.cuda,
    "hip": getattr(torch.version, "hip", None),
    "cxx11_abi": bool(torch.compiled_with_cxx11_abi()),
})
"""
_MISSING = """
import importlib.util
answer([name for name in sys.argv[1:] if importlib.util.find_spec(name) is None])
"""
_IMPORT = """
import importlib
sys.path[:0] = sys.argv[2:]
import torch
importlib.import_module(sys.argv[1])
answer(True)
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    python: str  # "3.12"
    abi: str  # "cp312"
    platform: str  # "linux_x86_64"
    torch: str
    cuda: str | None
    hip: str | None
    cxx11_abi: bool

    @property
    def torch_minor(self) -> str:
        return ".".join(self.torch.split(".")[:2])

    @property
    def accelerator(self) -> str:
        return f"HIP {self.hip}" if self.hip else f"CUDA {self.cuda}"

    def __str__(self) -> str:
        abi = "the C++11 ABI" if self.cxx11_abi else "the old C++ ABI"
        return f"Python {self.python} on {self.platform}, torch {self.torch}, {self.accelerator}, {abi}"


def _ask(python: str, script: str, arguments: list[str], seconds: float) -> Any:
    with Child(python).start_script(python, script, *arguments) as child:
        return child.result(total=seconds)


def probe_interpreter(python: str, seconds: float) -> Interpreter:
    """`python` is a program or an environment's directory."""
    found = shutil.which(os.path.join(python, "bin", "python") if os.path.isdir(python) else python)
    if not found:
        raise UsageError(f"{python} is not a Python or an environment", hint="check --python")
    executable = os.path.abspath(found)  # not resolved: the link is what selects an environment
    try:
        reply = _ask(executable, _DESCRIBE, [], seconds)
    except BuildError as failure:
        raise UnsupportedError(
            f"{failure.message} when asked about its torch",
            evidence=failure.evidence,
            hint="check that it can import torch; a slow file system may need a longer --timeout",
        ) from None
    if reply is None:
        raise UnsupportedError(f"{executable} has no torch", hint="install torch first, or name a --python")
    if not reply["cuda"] and not reply["hip"]:
        raise UnsupportedError(
            f"torch {reply['torch']} in {executable} is built for neither CUDA nor ROCm",
            hint="install the build of torch for your GPUs first",
        )
    return Interpreter(executable, **reply)


def missing_modules(interpreter: Interpreter, modules: Iterable[str], seconds: float) -> list[str]:
    return list(_ask(interpreter.executable, _MISSING, list(modules), seconds))


def check_import(
    interpreter: Interpreter, module: str, seconds: float, *, hint: str, first: Path | None = None
) -> None:
    """Imports `module` after torch, looking in `first` before the installed packages."""
    try:
        _ask(interpreter.executable, _IMPORT, [module, *([str(first)] if first else [])], seconds)
    except BuildError as failure:
        raise TorchextError(
            f"{module} does not import beside torch {interpreter.torch}: {failure.message}",
            evidence=failure.evidence,
            hint=hint,
        ) from None
