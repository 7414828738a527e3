"""A stored module: a head of JSON, and its file in pieces, since one can pass an entry's limit."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from torchext.bundle.device_code import misfit
from torchext.store.entry import ANY, BINARIES, is_key, is_kind, kind_for

_PIECE = 64 << 20
_SECTIONS = ("builds", "flags", "sources")

Parts = dict[str, dict[str, str]]  # by section, then by name


class _Tier(Protocol):
    def get(self, kind: str, key: str) -> bytes | None: ...


@dataclass(frozen=True)
class Module:
    builder: str
    name: str
    target: str
    parts: Parts  # what was asked for
    reads: dict[str, str]  # what else its build took
    size: int
    pieces: list[str]  # their keys

    @property
    def kind_of_pieces(self) -> str:
        return kind_for(BINARIES, self.target)

    @property
    def summary(self) -> dict[str, Any]:
        named = {"builder": self.builder, "name": self.name, "target": self.target}
        return {**named, "bytes": self.size, "flags": self.parts["flags"], "reads": len(self.reads)}

    def file_in(self, tier: _Tier) -> bytes:
        return b"".join(tier.get(self.kind_of_pieces, key) or b"" for key in self.pieces)

    def fault_of(self, file: bytes) -> str | None:
        if len(file) != self.size:
            return "a piece of it is lost"
        return None if self.target == ANY else misfit(file, self.target)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Module | None":
        with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            head = json.loads(data)
            module = cls(
                builder=str(head["builder"]),
                name=str(head["name"]),
                target=str(head["target"]),
                parts={section: _texts(head["parts"][section]) for section in _SECTIONS},
                reads=_texts(head["reads"]),
                size=int(head["size"]),
                pieces=[*head["pieces"]],
            )
            if is_kind(module.kind_of_pieces) and all(map(is_key, module.pieces)):
                return module
        return None


def _texts(document: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in document.items()}


def pieces_of(file: bytes) -> Iterator[tuple[str, bytes]]:
    pieces = (file[start : start + _PIECE] for start in range(0, len(file), _PIECE))
    return ((hashlib.sha256(piece).hexdigest(), piece) for piece in pieces)
