"""A pack's manifest: what it was built with, what it was asked for, and what it holds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from torchext.errors import PackError
from torchext.store import entry
from torchext.store.provenance import Contribution, joined, thinned, unfinished
from torchext.targets import Profile, Software, twin_named, without_registers

FORMAT = 1
MAX_MANIFEST_BYTES = 4 << 20
MAX_ENTRIES = 1_000_000
MAX_EXPANDED_BYTES = 256 << 30

_T = TypeVar("_T")


@dataclass(frozen=True, order=True)
class RequestedProfile:
    """A profile that a build was asked for."""

    name: str
    target: str
    identity: str
    shards: tuple[tuple[int, int], ...] = ()  # each (I, N) that is here, of a build that is not whole yet

    @classmethod
    def of(cls, profile: Profile, shard: tuple[int, int] | None = None) -> RequestedProfile:
        return cls(profile.name, profile.target, profile.identity, unfinished([shard] if shard else []))


@dataclass(frozen=True)
class Origin:
    """What a build says about its pack. The rest of a manifest is counted from the entries."""

    software: Software
    requests: tuple[RequestedProfile, ...] = ()
    lacking: frozenset[tuple[str, str]] = frozenset()  # (key, target) that was wanted and left out
    contributions: tuple[Contribution, ...] = ()

    def names(self) -> dict[str, str]:
        """By identity. Twins share their entries, and so are named together."""
        return {
            request.identity: "/".join(
                each.name for each in self.requests if each.identity == request.identity
            )
            for request in self.requests
        }

    def joined(self, other: Origin, ours: str, theirs: str) -> Origin:
        if differences := self.software.differences(other.software):
            raise PackError(
                f"{ours} and {theirs} are for different builds, and one pack serves one",
                evidence=[f"{what}: {one} and {another}" for what, one, another in differences],
                hint="keep a pack for each, and name both in TORCHEXT_PACKS; or remove the older pack",
            )
        known = {name: value for name, value in other.software.to_json().items() if value}
        requests = distinct([*self.requests, *other.requests])
        contributions = joined([*self.contributions, *other.contributions])
        return Origin(replace(self.software, **known), requests, self.lacking | other.lacking, contributions)

    def only(self, targets: frozenset[str]) -> Origin:
        requests = tuple(request for request in self.requests if request.target in targets)
        lacking = frozenset(gap for gap in self.lacking if gap[1] in targets)
        return Origin(
            self.software, requests, lacking, thinned(self.contributions, {r.identity for r in requests})
        )


@dataclass(frozen=True)
class Manifest:
    origin: Origin
    entries: Mapping[str, int] = field(default_factory=dict)  # by kind, in the order of the index
    slices: Mapping[str, int] = field(default_factory=dict)  # by target
    producers: Mapping[str, int] = field(default_factory=dict)  # slices, by code generator
    expanded_bytes: int = 0
    index_sha256: str = ""

    @property
    def software(self) -> Software:
        return self.origin.software

    @property
    def profiles(self) -> tuple[str, ...]:
        return tuple(request.name for request in self.origin.requests)

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(sorted({*self.slices, *(request.target for request in self.origin.requests)}))

    @property
    def count(self) -> int:
        return sum(self.entries.values())

    def excess(self) -> str | None:
        """The limit that this pack exceeds, if any."""
        if self.count > MAX_ENTRIES:
            return f"it has {self.count:,} entries, and the limit is {MAX_ENTRIES:,}"
        if self.expanded_bytes > MAX_EXPANDED_BYTES:
            return f"it expands to {self.expanded_bytes:,} bytes, and the limit is {MAX_EXPANDED_BYTES:,}"
        return None

    def to_json(self, *, for_pack: bool = False) -> dict[str, Any]:
        """Only the pack itself gets the words that --record-command kept."""
        return {
            "format": FORMAT,
            "builds": self.software.to_json(),
            "profiles": [asdict(request) for request in self.origin.requests],
            "lacking": sorted(self.origin.lacking),
            "sources": [each.to_json(for_pack=for_pack) for each in self.origin.contributions],
            **{each.name: getattr(self, each.name) for each in fields(self) if each.name != "origin"},
        }

    def to_bytes(self) -> bytes:
        data = json.dumps(self.to_json(for_pack=True), indent=1, sort_keys=True).encode() + b"\n"
        if len(data) <= MAX_MANIFEST_BYTES:
            return data
        shorter = tuple(each.shortened() for each in self.origin.contributions)
        if shorter == self.origin.contributions:
            return data
        return replace(self, origin=replace(self.origin, contributions=shorter)).to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Manifest:
        """Raises ValueError for anything but a manifest. Fields that a later release adds are ignored."""
        try:
            document = json.loads(data)
            if document["format"] != FORMAT:
                raise ValueError("it names another format than the archive does")
            origin = Origin(
                Software.from_json(document["builds"]),
                distinct(map(_request, document["profiles"])),
                frozenset((_typed(key, str), _typed(target, str)) for key, target in document["lacking"]),
                joined(map(Contribution.from_json, document.get("sources", ()))),
            )
            manifest = cls(
                origin,
                entries=_counts(document["entries"]),
                slices=_counts(document["slices"]),
                producers=_counts(document["producers"]),
                expanded_bytes=_typed(document["expanded_bytes"], int),
                index_sha256=_typed(document["index_sha256"], str),
            )
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        except (TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None
        for kind in manifest.entries:
            entry.check_kind(kind)
        return manifest


def distinct(requests: Iterable[RequestedProfile]) -> tuple[RequestedProfile, ...]:
    """One request for each profile, with the shards of all."""
    found: dict[tuple[str, str], RequestedProfile] = {}
    for request in sorted(requests):
        first = found.get(which := (request.identity, twin_named(request.name)), request)
        found[which] = replace(first, shards=tuple({*first.shards, *request.shards}))
    return tuple(replace(request, shards=unfinished(request.shards)) for request in found.values())


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
        raise ValueError(f"{value!r:.60} is out of place")
    return value


def _counts(document: Mapping[str, object]) -> dict[str, int]:
    return {name: _typed(document[name], int) for name in sorted(document.keys())}


def _request(document: Mapping[str, Any]) -> RequestedProfile:
    name, target, identity = (_typed(document[each], str) for each in ("name", "target", "identity"))
    shards = tuple((_typed(index, int), _typed(total, int)) for index, total in document["shards"])
    return RequestedProfile(name, target, without_registers(identity), shards)
