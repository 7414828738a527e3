"""This package and its dependencies, as files for a Python that may not have them."""

from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import torchext
from torchext.errors import UnsupportedError

_DISTRIBUTION = "torchext-multiarch"
# Any Python that trains has its own torch and numpy, which must stay. Only our commands use the others.
_LEFT_OUT = {"torch", "numpy", "httpx", "prometheus-client", "pydantic"}


def find_payload() -> dict[str, str | Path]:
    """The text or the source of each entry of a directory for the end of PYTHONPATH."""
    try:
        ours = metadata.distribution(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise UnsupportedError("torchext is importable but not installed", hint="pip install it") from None
    info = f"{_DISTRIBUTION.replace('-', '_')}-{ours.version}.dist-info"
    payload: dict[str, str | Path] = {
        "torchext": Path(torchext.__file__).parent,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {_DISTRIBUTION}\nVersion: {ours.version}\n",
        f"{info}/entry_points.txt": ours.read_text("entry_points.txt") or "",
    }
    for dependency in _dependencies(ours, set(_LEFT_OUT)):
        # Their compiled parts are optional speed-ups, which another Python version passes over.
        for name in sorted({file.parts[0] for file in dependency.files or () if file.suffix == ".py"}):
            if name != "..":
                payload[name] = Path(str(dependency.locate_file(name)))
    return payload


def _dependencies(distribution: metadata.Distribution, seen: set[str]) -> list[metadata.Distribution]:
    found = []
    for requirement in map(Requirement, distribution.requires or ()):
        name = canonicalize_name(requirement.name)
        if name in seen or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        seen.add(name)
        for dependency in list(metadata.distributions(name=name))[:1]:
            found += [dependency, *_dependencies(dependency, seen)]
    return found
