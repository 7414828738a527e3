"""Is a pack intact and complete? Nothing from the pack is run, and one entry is held at a time.

A kernel that a target never runs is not lacking there, so the kernels alone cannot tell. Complete
means that a build was asked for each profile, that all its shards are here, that it left nothing
out, that the pack holds what that build counted, and that no profile lacks its sources' graphs.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchext.bundle import Bundle, check_code_object
from torchext.errors import TorchextError
from torchext.progress import Progress
from torchext.store import entry, provenance
from torchext.store.manifest import Manifest
from torchext.store.module import Module
from torchext.store.pack import Pack
from torchext.store.writing import bundle_of, processor
from torchext.targets import TARGETS, Profile, twin_named

_NAMED = 20  # a longer list of faults tells no more


@dataclass(frozen=True)
class Verdict:
    name: str
    sha256: str
    manifest: Manifest
    profiles: tuple[str, ...]  # those that were checked
    problems: list[str]
    notes: list[str]  # what a node may compile all the same

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        return {
            "pack": self.name,
            "sha256": self.sha256,
            "ok": self.ok,
            "profiles": list(self.profiles),
            "problems": self.problems,
            "notes": self.notes,
            "manifest": self.manifest.to_json(),
        }

    def lines(self) -> list[str]:
        manifest = self.manifest
        kernels = manifest.entries.get(entry.KERNELS, 0)
        complete = f"complete for {', '.join(self.profiles) or 'what was asked'}"
        lines = [
            f"{self.name}: intact, {'and ' + complete if self.ok else 'but it fails the check'}",
            *(
                f"  {target}: {manifest.slices.get(target, 0)} of {kernels} kernels"
                for target in manifest.targets
            ),
            *(f"  problem: {problem}" for problem in self.problems),
            *(f"  note: {note}" for note in self.notes),
        ]
        return [line.replace("\n", " ") for line in lines]  # names from a pack start no line of their own


def verify_pack(pack: Pack, profiles: Iterable[Profile] = (), progress: Progress | None = None) -> Verdict:
    """Check for `profiles`, or for all that the pack was built for. Damage raises PackError."""
    wanted, manifest = tuple(profiles), pack.manifest
    slices, faults, count = collections.Counter[str](), [], 0
    with_graphs = set()
    for done, (member, data) in enumerate(pack.scan(), 1):
        if member.kind == entry.KERNELS:
            bundle = bundle_of(member, data)
            slices.update(processor(each.target) for each in bundle.slices)
            for fault in _unsound_slices(bundle):
                count += 1
                faults += [fault] if count <= _NAMED else []
        elif entry.form_of(member.kind) == entry.GRAPHS:
            with_graphs.add(provenance.profile_of_graph(data))
        elif entry.form_of(member.kind) == entry.MODULES:
            faults += _unsound_module(pack, data)
        if progress:
            progress.update("entries", done, manifest.count)
    if dict(slices) != dict(manifest.slices):
        raise pack.refusal("its kernels have other slices than its manifest counts")
    if count > _NAMED:
        faults.append(f"and {count - _NAMED} more slices")
    names = tuple(profile.name for profile in wanted) or manifest.profiles
    found = list(_gaps_of_sources(pack, wanted, with_graphs))
    problems = [*faults, *_gaps(pack, wanted), *(text for fails, text in found if fails)]
    return Verdict(
        pack.name, pack.sha256(), manifest, names, problems, [text for fails, text in found if not fails]
    )


def _gaps_of_sources(
    pack: Pack, wanted: tuple[Profile, ...], with_graphs: set[str | None]
) -> Iterator[tuple[bool, str]]:
    origin = pack.manifest.origin
    is_recorded = any(each.kind == provenance.RECORDING for each in origin.contributions)
    for profile in wanted:
        built = [each.name for each in origin.requests if each.identity == profile.identity]
        if built and profile.twin not in map(twin_named, built):
            why = "a library that chooses by the GPU's name may compile there"
            yield False, f"it was built for {built[0]}, not for its twin {profile.name}: {why}"
    kinds = (kind for kind in pack.kinds() if entry.form_of(kind) == entry.MODULES)
    with_modules = {target for kind in kinds if (target := entry.target_of(kind))}
    for request in origin.requests:
        if not wanted or request.identity in {profile.identity for profile in wanted}:
            # Shards that the request itself lacks are named once.
            made = [replace(each, shards=()) if request.shards else each for each in origin.contributions]
            found = list(provenance.gaps(made, request.identity, request.name, pack.name))
            yield from found
            if with_modules and request.target not in with_modules:
                yield False, f"{request.name} has none of the modules that {min(with_modules)} has"
            if not found and request.identity not in with_graphs and (with_graphs or is_recorded):
                yield (
                    False,
                    f"{request.name} gets kernels only: its nodes run Inductor, which may ask for others",
                )


def _unsound_slices(bundle: Bundle) -> Iterator[str]:
    for each in bundle.slices:
        if processor(each.target) in TARGETS:  # a later release may know more
            try:
                check_code_object(each.code, each.launch, each.target, bundle.signature)
            except TorchextError as error:
                yield "; ".join([f"{bundle.name} for {each.target}: {error.message}", *error.evidence])


def _unsound_module(pack: Pack, head: bytes) -> Iterator[str]:
    if (module := Module.from_bytes(head)) and (fault := module.fault_of(module.file_in(pack))):
        yield f"the module {module.name} for {module.target}: {fault}"


def _gaps(pack: Pack, wanted: tuple[Profile, ...]) -> Iterator[str]:
    origin = pack.manifest.origin
    requests = {request.identity: request for request in origin.requests}
    for profile in wanted:
        if profile.identity not in requests:
            held = ", ".join(pack.manifest.profiles) or "no profile"
            same_target = profile.target in pack.manifest.targets
            why = f"; {profile.target} alone does not decide graphs and tuning" if same_target else ""
            yield f"it was built for {held}, not for {profile.name} ({profile.target}){why}"
        for what, ours, theirs in origin.software.differences(profile.software):
            yield f"it was built with {what} {ours}, and {profile.name} has {theirs}"

    identities = {profile.identity for profile in wanted} or set(requests)
    for request in origin.requests:
        if request.shards and request.identity in identities:
            shards = ", ".join(f"{index}/{total}" for index, total in request.shards)
            yield f"for {request.name} it has only shard {shards}; `torchext pack merge` adds the others"

    targets = {profile.target for profile in wanted}
    lacking = sorted(gap for gap in origin.lacking if not targets or gap[1] in targets)
    for key, target in lacking[:_NAMED]:
        data = pack.get(entry.KERNELS, key) if entry.is_key(key) else None
        yield f"{Bundle.from_bytes(data).name if data else key} was left out for {target}"
    if len(lacking) > _NAMED:
        yield f"and {len(lacking) - _NAMED} more slices were left out"
