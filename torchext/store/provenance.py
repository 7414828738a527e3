"""How a pack was made: what each build gave each profile, and what follows from that for `verify`."""

from __future__ import annotations

import collections
import hashlib
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torchext.redaction import WITHHELD, redact_command, redact_value
from torchext.store.entry import key_field
from torchext.targets import without_registers

MODEL, COMMAND, LLVM_IR, RECORDING, PACK = "model", "command", "LLVM IR", "recording", "pack"
_DIGITS = 16  # of a key's end; its start is shared by its namesakes
Shards = tuple[tuple[int, int], ...]


@dataclass(frozen=True, order=True)
class Contribution:
    """One build's part of a pack, for one profile."""

    kind: str
    source: str = ""  # as the user named it; a cache or a pack has no lasting name
    flags: tuple[str, ...] = ()
    profile: str = ""  # its identity
    graphs: str = ""  # see `listing`
    kernels: str = ""
    unstored: int = 0  # graphs that the source has and the pack has not
    untuned: int = field(default=0, kw_only=True)  # those of them that `run --tune` stores
    shards: Shards = ()  # those that are here, of a build that is not whole yet
    peak_memory: int = field(default=0, compare=False)  # the forecast in bytes, or 0 for none
    typed: tuple[str, ...] = field(default=(), repr=False)  # the source and flags whole, where those are not
    is_recorded: bool = False  # `typed` is written to packs, as --record-command asks

    @property
    def label(self) -> str:
        if self.kind == COMMAND:  # its source is its words, quoted as for a shell
            return f"{shlex.join([*self.flags, '--'])} {self.source}"
        return shlex.join([self.source, *self.flags]) if self.source else f"a {self.kind}"

    def withholding(self, record: bool = False) -> Contribution:
        """With only plain words in its source and flags, which is all that anything shows."""
        source, flags = self.source, self.flags
        if self.kind == MODEL:
            source = ":".join(redact_value("", part) for part in source.split(":", 1))
            flags = tuple(redact_command(list(flags)))
        elif self.kind == COMMAND:
            try:
                source = shlex.join(redact_command(shlex.split(source)))
            except ValueError:
                source = WITHHELD
        if WITHHELD not in " ".join([source, *flags]):
            return self
        return replace(self, source=source, flags=flags, typed=(self.source, *self.flags), is_recorded=record)

    def as_typed(self) -> Contribution:
        return replace(self, source=self.typed[0], flags=self.typed[1:]) if self.typed else self

    def to_json(self, *, for_pack: bool = False) -> dict[str, Any]:
        document = asdict(self)
        del document["typed"], document["is_recorded"]
        return {**document, "typed": self.typed if self.is_recorded else ()} if for_pack else document

    def shortened(self) -> Contribution:
        """With a digest in place of its kernels, for a manifest that has no room for them."""
        digest = "#" + hashlib.sha256(self.kernels.encode()).hexdigest()
        return replace(self, kernels=min(self.kernels, digest, key=len))

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Contribution:
        names = ("kind", "source", "profile", "graphs", "kernels")
        texts: dict[str, Any] = {name: str(document[name]) for name in names}
        shards = tuple((int(index), int(total)) for index, total in document["shards"])
        read = cls(
            **texts,
            flags=tuple(map(str, document["flags"])),
            unstored=int(document["unstored"]),
            untuned=int(document.get("untuned", 0)),
            shards=shards,
            peak_memory=int(document.get("peak_memory", 0)),
            typed=tuple(map(str, document.get("typed", ()))),
        )
        if "typed" not in document:  # an earlier release withheld less, and no new pack may inherit that
            return read.withholding()
        # What is shown comes from what would run, so that a pack cannot show one command and run another.
        return replace(read.as_typed(), typed=()).withholding(record=True) if read.typed else read


def listing(keys: Iterable[str]) -> str:
    """One string, since every node parses the manifest."""
    return " ".join(sorted({key[-_DIGITS:] for key in keys}))


def unfinished(shards: Iterable[tuple[int, int]]) -> Shards:
    present = sorted(shards)
    counts = collections.Counter(total for _, total in present)
    return tuple((index, total) for index, total in present if counts[total] < total)


def joined(contributions: Iterable[Contribution]) -> tuple[Contribution, ...]:
    """Each shard lists all that its build makes, so only those of one build complete each other."""
    parts: dict[Contribution, list[Shards]] = {}
    for each in sorted(contributions, key=lambda each: -each.peak_memory):  # the first of equals stays
        parts.setdefault(replace(each, shards=()), []).append(each.shards)
    return tuple(
        sorted(
            replace(
                whole, shards=unfinished({shard for part in found for shard in part}) if all(found) else ()
            )
            for whole, found in parts.items()
        )
    )


def thinned(made: Sequence[Contribution], profiles: set[str]) -> tuple[Contribution, ...]:
    """Those of `profiles`, and of any whose model they lack: leaving that GPU out must not hide it."""
    kept = profiles | {each.profile for each in made if any(_would_compile(made, each, p) for p in profiles)}
    return tuple(each for each in made if each.profile in kept)


def profile_of_graph(entry: bytes) -> str | None:
    """The identity of the profile that a graph's entry serves, from its first line."""
    return profile_of_gpu(gpu) if isinstance(gpu := key_field(entry, "gpu"), str) else None


def profile_of_gpu(gpu: str) -> str:
    """The identity of the profile in a graph key's `gpu`."""
    return without_registers(gpu.partition("; ")[0])


def gaps(made: Sequence[Contribution], profile: str, name: str, pack: str) -> Iterator[tuple[bool, str]]:
    """What the profile of this identity and name lacks, each with whether its nodes would compile for it."""
    own = [each for each in made if each.profile == profile]
    for each in own:
        if each.shards:
            shards = ", ".join(f"{index}/{total}" for index, total in each.shards)
            yield True, f"for {name} it has only shard {shards} of {each.label}; merge that build's others"
    for label in sorted({each.label for each in own}):
        best = min((each for each in own if each.label == label), key=lambda each: each.unstored)
        if best.untuned and not _was_run(own):
            cure = f"`torchext run --tune --pack {shlex.quote(pack)}` on one such node adds them"
            yield True, f"{label} has {best.untuned} graph(s) whose kernels {name} must time; {cure}"
        if unstored := best.unstored - best.untuned:
            yield not _was_run(own), f"{label} has {unstored} graph(s) that could not be stored for {name}"
    for label, model in {each.label: each for each in made if _is_lacking(made, each, profile)}.items():
        words = [label, f"--arch {name} -o {shlex.quote(pack)}"]
        cure = f"`torchext build {' '.join(words[:: -1 if model.kind == COMMAND else 1])}` adds them"
        yield _would_compile(made, model, profile), f"{name} lacks the graphs of {label}; {cure}"


def sources_for(made: Sequence[Contribution], profile: str) -> list[Contribution]:
    """The profile's own, and those of each profile that has all of its own. A new one gets all."""
    own = _labels(made, profile)
    found = [each for each in made if each.kind in (MODEL, COMMAND) and own <= _labels(made, each.profile)]
    whole = {each.label for each in found if each.typed}  # it was built again, with --record-command
    return [each for each in found if each.typed or each.label not in whole]


def _was_run(own: Iterable[Contribution]) -> bool:
    return any(each.kind == RECORDING and each.graphs for each in own)


def _is_lacking(made: Sequence[Contribution], model: Contribution, profile: str) -> bool:
    return (
        model.kind in (MODEL, COMMAND)
        and bool(model.graphs or model.unstored)
        and model.label not in _labels(made, profile)
    )


def _would_compile(made: Sequence[Contribution], model: Contribution, profile: str) -> bool:
    """A fleet may run another model, or other flags, on each kind of GPU. That is no gap."""
    has_its_own = _labels(made, profile) - _labels(made, model.profile)
    was_run = _was_run(each for each in made if each.profile == profile)
    return _is_lacking(made, model, profile) and not (has_its_own or was_run)


def _labels(made: Sequence[Contribution], profile: str) -> set[str]:
    return {each.label for each in made if each.kind in (MODEL, COMMAND) and each.profile == profile}
