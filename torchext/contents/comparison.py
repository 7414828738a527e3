"""What came, went and changed between two packs."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchext.bundle import Bundle
from torchext.contents.entries import MALFORMED, UNNAMED, Stored, usage
from torchext.keys.differences import changes, differences, first_few
from torchext.keys.key import FRAME
from torchext.modules.differences import between
from torchext.modules.places import shown
from torchext.store import Pack
from torchext.store.entry import (
    BINARIES,
    FRAMES,
    GRAPHS,
    KERNELS,
    MODULES,
    RECIPES,
)
from torchext.store.module import Module
from torchext.store.writing import bundle_of

CAME, WENT, CHANGED = "came", "went", "changed"
SECTIONS = ("builds", "profiles", "sources", GRAPHS, FRAMES, MODULES, KERNELS)  # then any other kind


@dataclass(frozen=True)
class Change:
    section: str
    where: str  # a profile or a target, if it is about one
    change: str
    name: str
    detail: str
    old: dict[str, Any] | None
    new: dict[str, Any] | None


@dataclass(frozen=True)
class _Item:
    name: str
    # Ever weaker ways to know it in the other pack. None matches nothing.
    likeness: Sequence[Hashable]
    content: object  # differs if it has changed
    document: dict[str, Any] = field(default_factory=dict)
    stored: Stored | None = None
    module: Module | None = None


_Items = dict[tuple[str, str], list[_Item]]  # by section, and profile's identity or target


def compare(old: Pack, new: Pack) -> list[Change]:
    """Every byte of both is checked."""
    names = old.manifest.origin.names() | new.manifest.origin.names()
    before, after = _items(old, names), _items(new, names)
    found = []
    for place in before.keys() | after.keys():
        note = partial(Change, place[0], names.get(place[1], place[1]))
        for was, now in _paired(before[place], after[place]):
            if was and now:
                if was.content != now.content:
                    found.append(note(CHANGED, now.name, _why(was, now), was.document, now.document))
            elif now:
                found.append(note(CAME, now.name, "", None, now.document))
            elif was:
                found.append(note(WENT, was.name, "", was.document, None))
    order = {section: number for number, section in enumerate(SECTIONS)}
    return sorted(
        found,
        key=lambda c: (order.get(c.section, len(order)), c.section, c.where, c.name, c.change, c.detail),
    )


def _paired(old: list[_Item], new: list[_Item]) -> Iterator[tuple[_Item | None, _Item | None]]:
    def rank(item: _Item) -> tuple[object, ...]:
        """Among several that are alike, this keeps a pairing from making up a change in spills."""
        return item.document.get("spills") or 0, item.document.get("occupancy") or 0, item.name

    old, new = sorted(old, key=rank), sorted(new, key=rank)
    for level in range(max((len(item.likeness) for item in old), default=0)):
        waiting: dict[Hashable, list[_Item]] = defaultdict(list)
        for item in reversed(old):
            waiting[item.likeness[level]].append(item)
        unmatched = []
        for item in new:
            if item.likeness[level] is not None and (alike := waiting.get(item.likeness[level])):
                yield alike.pop(), item
            else:
                unmatched.append(item)
        old, new = sorted((item for rest in waiting.values() for item in rest), key=rank), unmatched
    yield from ((item, None) for item in old)
    yield from ((None, item) for item in new)


def _why(was: _Item, now: _Item) -> str:
    if was.module and now.module:
        asked = [each.detail for each in between(now.module.parts, was.module.parts)]
        read = [f"{shown(each.part)} differs" for each in changes(now.module.reads, was.module.reads)]
        return first_few(dict.fromkeys(asked + read), between="; ")
    if was.stored and now.stored:
        with suppress(*MALFORMED):
            if found := [each.detail for each in differences(now.stored.key, was.stored.key)]:
                return "; ".join(found)
        if now.stored.key.stage == FRAME:
            return "its guards, its source files or its graph differ"
    fields = (
        "version",
        "shards",
        "left out",
        "unstored",
        "guards",
        "needs",
        "untimed",
        "producer",
        "spills",
        "occupancy",
    )
    values = ((name, was.document.get(name), now.document.get(name)) for name in fields)
    return ", ".join(f"{name} {one} -> {other}" for name, one, other in values if one != other)


def _items(pack: Pack, names: dict[str, str]) -> _Items:
    items: _Items = defaultdict(list)
    for place, name, document in _facts(pack):  # a profile is the same under any name
        items[place].append(_Item(name, [place[0] == "profiles" or name], document, document))
    slices, blocks = [], {}
    for member, data in pack.scan():
        section, _, target = member.kind.partition("/")
        if section == KERNELS:
            slices += [(member.key, *each) for each in _slices(bundle_of(member, data))]
        elif section in (GRAPHS, FRAMES) and (stored := Stored.read(member.key, data)):
            names.setdefault(stored.profile, str(stored.key.profile))
            items[section, stored.profile].append(_stored_item(stored))
        elif section == MODULES and (module := Module.from_bytes(data)):
            name, likeness = f"{module.name} of {module.builder}", [member.key, member.key[:16]]
            items[section, target].append(_Item(name, likeness, member.key, module.summary, module=module))
        elif section != BINARIES:  # two builds of one module may differ in a path or a date
            digest = hashlib.sha256(data).digest()
            items[section, target].append(_Item(member.key, [member.key], digest, {"key": member.key}))
            if section == RECIPES:
                blocks[member.key] = _block_sizes(data)
    for key, name, target, digest, document in slices:
        config = blocks.get(key), document.get("warps")
        # One changed fusion renumbers all of Inductor's later kernels.
        alike = [key, (name, config), (re.sub(r"_\d+$", "", name), config)]
        items[KERNELS, target].append(_Item(name, alike, (key, digest), {"key": key, **document}))
    return items


def _facts(pack: Pack) -> Iterator[tuple[tuple[str, str], str, dict[str, Any]]]:
    origin = pack.manifest.origin
    for name, version in origin.software.to_json().items():
        yield ("builds", ""), name, {"version": version or "unknown"}
    for each in origin.requests:
        lacking = sum(target == each.target for _, target in origin.lacking)
        shards = " ".join(f"{index}/{total}" for index, total in each.shards) or "all"
        yield ("profiles", each.identity), each.name, {"shards": shards, "left out": lacking}
    builds = sorted(origin.contributions, key=lambda made: -made.unstored)  # a source's best build counts
    unstored = {(made.profile, made.label): made.unstored for made in builds}
    for (profile, label), count in unstored.items():
        yield ("sources", profile), label, {"unstored": count}


def _stored_item(stored: Stored) -> _Item:
    """By its key alone: its body also holds how long it took to compile."""
    key, document = stored.key, stored.document
    function = None if document["function"] == UNNAMED else re.sub(r":\d+\)$", "", document["function"])
    use = str([key.stage, document.get("training")])
    shapes = re.sub(
        r"\bs\d+", "s", str(document.get("inputs", document["key"][32:40]))
    )  # or a frame's number
    likeness = [
        document["key"],
        function and (function, use, shapes),
        (str(key.family), use, shapes),
        function and (function, use),
        (str(key.family), use),
    ]
    return _Item(stored.label, likeness, document["key"], document, stored)


def _slices(bundle: Bundle) -> Iterator[tuple[str, str, bytes, dict[str, Any]]]:
    for each in bundle.slices:
        digest = hashlib.sha256(each.code + ascii(each.launch).encode()).digest()
        yield bundle.name, each.target, digest, {"producer": each.producer, **usage(each)}
    for target in bundle.rejections:
        yield bundle.name, target, b"", {"producer": "refused"}


def _block_sizes(recipe: bytes) -> str | None:
    with suppress(*MALFORMED):
        constants = json.loads(recipe)["identity"]["specialisation"]
        return str(sorted((name, value) for name, value in constants.items() if value.isdecimal()))
    return None
