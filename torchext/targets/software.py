"""Which builds of torch, Triton and Python made or will use a pack."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Software:
    """An empty field is unknown, and differs from nothing."""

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
