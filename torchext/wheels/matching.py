"""Which wheel names fit an interpreter. Pure."""

import re
from collections.abc import Iterator

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from torchext.wheels.catalog import CUDA_ABI_WINDOWS, Package, Release
from torchext.wheels.interpreter import Interpreter

RELEASES = "https://github.com"


def loadable_torches(interpreter: Interpreter) -> list[str]:
    """The torch minors whose wheels load here, its own first."""
    shared = None if interpreter.hip else CUDA_ABI_WINDOWS.get(interpreter.torch_minor)
    return [interpreter.torch_minor, *([shared] if shared else [])]


def release_urls(package: Package, interpreter: Interpreter, host: str = RELEASES) -> Iterator[str]:
    """Where the project would have published a fitting wheel, best first."""
    label = (package.rocm_label if interpreter.hip else "cu") + _accelerator_version(interpreter)
    tags = f"{interpreter.abi.rstrip('t')}-{interpreter.abi}-{interpreter.platform}"
    for torch in loadable_torches(interpreter):
        local = f"{label}torch{torch}cxx11abi{str(interpreter.cxx11_abi).upper()}"
        for release in _releases_for(package, torch):
            name = f"{package.module}-{release.version}+{local}-{tags}.whl"
            yield f"{host}/{package.repository}/releases/download/{release.tag}/{name}"


def _releases_for(package: Package, torch: str) -> list[Release]:
    # Projects add wheels to a release later, so the newest is worth asking for any torch.
    return [release for release in package.releases if torch in release.torch] or [package.releases[0]]


def _accelerator_version(interpreter: Interpreter) -> str:
    """HIP's major and minor, or CUDA's major."""
    return "".join(
        interpreter.hip.split(".")[:2] if interpreter.hip else str(interpreter.cuda).split(".")[:1]
    )


def is_wheel_of(filename: str, package: Package) -> bool:
    try:
        return parse_wheel_filename(filename)[0] == package.name
    except (InvalidWheelFilename, InvalidVersion):
        return False


def misfit(filename: str, interpreter: Interpreter) -> str | None:
    """Why the wheel cannot be used, as far as its name says."""
    _, version, _, tags = parse_wheel_filename(filename)
    pythons = [tag for tag in tags if _python_fits(tag.interpreter, tag.abi, interpreter)]
    if not pythons:
        return f"for another Python than {interpreter.abi}"
    system, _, machine = interpreter.platform.partition("_")
    if not any(re.fullmatch(rf"any|(many)?{system}.*_{machine}", tag.platform) for tag in pythons):
        return f"for another platform than {interpreter.platform}"
    local = version.local or ""
    if built := re.search(r"(cu|rocm|hip)(\d+(?:\.\d+)?)", local):
        number = built[2].replace(".", "")
        same = (number if interpreter.hip else number[:2]) == _accelerator_version(interpreter)
        if not same or (built[1] == "cu") == bool(interpreter.hip):
            return f"for {built[0]}, not {interpreter.accelerator}"
    if (torch := built_for_torch(filename)) and torch not in loadable_torches(interpreter):
        return f"for torch {torch}, whose ABI is not known to be that of {interpreter.torch_minor}"
    if f"cxx11abi{str(not interpreter.cxx11_abi).lower()}" in local:
        return "for the other C++ ABI"
    return None


def _python_fits(python: str, abi: str, interpreter: Interpreter) -> bool:
    if abi == "abi3" and (oldest := re.fullmatch(r"cp3(\d+)", python)):
        return not interpreter.abi.endswith("t") and int(oldest[1]) <= int(interpreter.python.split(".")[1])
    return abi == interpreter.abi or (abi == "none" and python in ("py3", interpreter.abi))


def built_for_torch(filename: str) -> str | None:
    named = re.search(r"torch(\d+\.\d+)", parse_wheel_filename(filename)[1].local or "")
    return named[1] if named else None


def preference(filename: str, interpreter: Interpreter) -> tuple[bool, bool, Version]:
    """Greater is better: built for this very torch, then for a named one, then newest."""
    torch = built_for_torch(filename)
    return torch == interpreter.torch_minor, torch is not None, parse_wheel_filename(filename)[1]
