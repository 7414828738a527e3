"""Recipes: plain data from which a kernel is built for any target. No torch, no Triton."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torchext.errors import PackError

_FORMAT = 1
SAME_NAME = 16  # digits that the keys of all kernels with one name share
SAME_BUT_OPTIONS = 32  # digits shared by the keys of kernels that differ in options alone

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def _digest(value: Any, digits: int) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:digits]


@dataclass(frozen=True)
class Identity:
    """Everything that changes a kernel's code, apart from the target. Values are JSON."""

    name: str
    triton: str
    source: str  # a digest of the function, its callees and the values that they read
    specialisation: Mapping[str, str]  # argument -> its type or constant value, and its attributes
    variables: Mapping[str, Any]  # Triton's knobs and environment variables
    options: Mapping[str, Any]  # those that differ from the target's defaults

    @cached_property
    def key(self) -> str:
        """Related kernels get keys with a common prefix, so that neighbours can explain a miss."""
        rest = [self.name, self.triton, self.source, self.specialisation, self.variables]
        return (
            _digest(self.name, SAME_NAME)
            + _digest(rest, SAME_BUT_OPTIONS - SAME_NAME)
            + _digest([rest, self.options], 64 - SAME_BUT_OPTIONS)
        )

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(frozen=True)
class Recipe:
    """A target is in `sources` or in `rejections`, or else `limit` says why it is in neither."""

    identity: Identity
    language: str  # "triton" or "gluon"
    signature: tuple[tuple[str, str], ...]  # name and type of each run-time argument
    sources: Mapping[str, str]  # target -> the front end's output, as MLIR text
    rejections: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # target -> type and message
    libraries: Mapping[str, str] = field(default_factory=dict)  # the user's device libraries, in base64
    restriction: str = ""  # why it can hold for no target but those where it was recorded

    @property
    def key(self) -> str:
        return self.identity.key

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def limit(self) -> str:
        listed = ", ".join(sorted({*self.sources, *self.rejections}))
        return self.restriction or f"Triton's front end was run for {listed} only when it was recorded"

    def covers(self, target: str) -> bool:
        return target in self.sources or target in self.rejections

    def extended_by(self, other: "Recipe") -> "Recipe":
        """With the targets that only `other`, a recipe of the same key, covers."""
        sources = {target: text for target, text in other.sources.items() if not self.covers(target)}
        rejections = {target: why for target, why in other.rejections.items() if not self.covers(target)}
        return replace(
            self, sources={**self.sources, **sources}, rejections={**self.rejections, **rejections}
        )

    def to_bytes(self) -> bytes:
        sharers: dict[str, list[str]] = {}
        for target, text in sorted(self.sources.items()):
            sharers.setdefault(text, []).append(target)
        document = {
            "format": _FORMAT,
            "identity": self.identity.to_json(),
            "language": self.language,
            "signature": self.signature,
            "sources": [{"targets": targets, "text": text} for text, targets in sharers.items()],
            "rejections": self.rejections,
            "libraries": self.libraries,
            "limit": self.restriction,
        }
        return _canonical(document).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Recipe":
        try:
            document = json.loads(data)
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r}; this torchext reads {_FORMAT}")
            identity = document["identity"]
            return cls(
                Identity(
                    name=str(identity["name"]),
                    triton=str(identity["triton"]),
                    source=str(identity["source"]),
                    specialisation=dict(identity["specialisation"]),
                    variables=dict(identity["variables"]),
                    options=dict(identity["options"]),
                ),
                str(document["language"]),
                tuple((str(name), str(kind)) for name, kind in document["signature"]),
                {str(t): str(source["text"]) for source in document["sources"] for t in source["targets"]},
                {target: dict(rejection) for target, rejection in document["rejections"].items()},
                dict(document["libraries"]),
                str(document["limit"]),
            )
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise PackError("a recipe cannot be read", evidence=[repr(error)]) from None


@dataclass(frozen=True)
class KernelConfigs:
    """The configs of one kernel, among which a node picks. A virtual GPU sends these to its build."""

    recipes: tuple[Recipe, ...]
    fallback: tuple[Recipe, ...] = ()  # compiled only if none of the others fits the GPU
    required: bool = True  # the model cannot run unless one of them does
    built: bool = False  # by the worker, just now
