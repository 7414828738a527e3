"""The Triton, torch and Python that are installed, found without importing them."""

import base64
import functools
import hashlib
import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torchext.errors import UnsupportedError

# Nothing in these can change an AMD kernel.
_IRRELEVANT = {"__pycache__", "nvidia", "include", "profiler", "instrumentation", "libproton.so"}
_LARGE = 4 << 20
_INSTALL_SECONDS = 600


@dataclass(frozen=True)
class Software:
    """The builds that made or will use a pack. An empty field is unknown, and differs from nothing."""

    torch: str = ""  # "2.14.1+rocm7.2"
    triton: str = ""  # the version, then a digest of the compiler's files: "3.8.0 (1f0c9b2e77aa41d0)"
    python: str = ""  # the ABI: "cpython-311-x86_64-linux-gnu"
    hip: str = ""  # for people to read; neither kernels nor graphs depend on it

    def differences(self, other: "Software") -> list[tuple[str, str, str]]:
        """(what, ours, theirs) for each build that keeps one side's pack from serving the other."""
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in ("torch", "triton", "python"))
        return [(name, ours, theirs) for name, ours, theirs in pairs if ours and theirs and ours != theirs]

    def to_json(self) -> dict[str, str]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Software":
        return cls(**{field.name: str(document.get(field.name) or "") for field in fields(cls)})


def triton_root() -> Path:
    root = package_root("triton")
    if root is None:
        raise UnsupportedError(
            "Triton is not installed",
            hint="ROCm's torch comes with its own Triton, so install torch again from the same index; "
            "with any other torch: pip install triton",
        )
    return root


@functools.cache
def triton_version() -> str:
    return _assigned(triton_root() / "__init__.py", "__version__")


@functools.cache
def triton_identity() -> str:
    """The version with a digest of the compiler's code and device libraries, wherever they are installed."""
    root = triton_root()
    digest = hashlib.sha256()
    for path in _compiler_files(root):
        name = path.relative_to(root).as_posix()
        digest.update(name.encode() + b"\0" + (_recorded_digest(root, name) or file_digest(path)))
    return f"{triton_version()} ({digest.hexdigest()[:16]})"


def python_abi() -> str:
    return str(sysconfig.get_config_var("SOABI"))


def local_software() -> Software:
    torch = package_root("torch")
    return Software(
        torch=_assigned(torch / "version.py", "__version__") if torch else "",
        triton=triton_identity() if package_root("triton") else "",
        python=python_abi(),
        hip=_assigned(torch / "version.py", "hip") if torch else "",
    )


@functools.cache
def is_rocm_torch() -> bool:
    """Read from disk: it is needed before torch is imported, and where torch.version is disguised."""
    torch = package_root("torch")
    return bool(torch and _assigned(torch / "version.py", "hip"))


def file_digest(path: str | Path) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()


def package_root(name: str) -> Path | None:
    """The directory or file of a top-level module, which is not imported."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # something other than a module was put in sys.modules
        return None
    if spec is None or spec.origin is None:  # a bare directory of that name is no installation
        return None
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def _assigned(path: Path, name: str) -> str:
    match = re.search(rf"""^{name}\b[^=\n]*=\s*['"]([^'"]*)""", path.read_text("utf-8"), re.MULTILINE)
    return match[1] if match else ""


def _compiler_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(set(subdirectories) - _IRRELEVANT)
        for name in sorted(set(names) - _IRRELEVANT):
            if name.endswith((".py", ".bc")) or (name.startswith("libtriton") and name.endswith(".so")):
                yield Path(directory, name)


def _recorded_digest(root: Path, name: str) -> bytes | None:
    """The installer's SHA-256 of a large file that has not changed since. Reading libtriton takes 0.4 s."""
    status = (root / name).stat()
    if status.st_size < _LARGE:
        return None
    line = re.compile(rf"^triton/{re.escape(name)},sha256=([\w-]{{43}}),{status.st_size}$", re.MULTILINE)
    # Two distributions that both claim the file (triton and triton-rocm) cannot both be right.
    claims = [
        (record, match[1])
        for record in root.parent.glob("*triton*.dist-info/RECORD")
        for match in line.finditer(record.read_text("utf-8"))
    ]
    if len(claims) != 1 or status.st_mtime > claims[0][0].stat().st_mtime + _INSTALL_SECONDS:
        return None
    return base64.urlsafe_b64decode(claims[0][1] + "=")
