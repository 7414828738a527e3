"""What a pack or a cache is for: its sources, and what it gives each profile."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torchext.contents.entries import MALFORMED, Stored
from torchext.store import Cache, Pack
from torchext.store.entry import FRAMES, GRAPHS, MODULES, TUNING, form_of
from torchext.store.manifest import Origin
from torchext.store.module import Module
from torchext.targets import Software

# Each kind of decision is stored as another type of JSON.
_DECISIONS = {
    dict: "kernel configs",
    int: "kernel configs",
    bool: "paddings",
    list: "templates",
    float: "fusions",
}


def read_all(tier: Pack | Cache, kind: str, damaged: list[str]) -> Iterator[tuple[str, bytes]]:
    for key in tier.keys(kind):
        if (data := tier.get(kind, key)) is not None:
            yield key, data
        elif (kind, key) in tier.damaged:  # or else it was pruned since it was listed
            damaged.append(f"{kind}/{key}")


def sources(origin: Origin) -> list[dict[str, Any]]:
    """Each once, with its forecast for each profile. That is None where the pack does not say."""
    names = origin.names()
    found: dict[str, dict[str, Any]] = {}
    for each in sorted(origin.contributions, key=lambda each: (each.label, each.peak_memory)):
        source = {"label": each.label, "kind": each.kind, "source": each.source, "flags": list(each.flags)}
        entry = found.setdefault(each.label, {**source, "peak_memory": {}})
        if each.typed:
            entry["holds_withheld_words"] = True
        entry["peak_memory"][names.get(each.profile, each.profile)] = each.peak_memory or None
    return list(found.values())


def purpose(tier: Pack | Cache, damaged: list[str]) -> dict[str, Any]:
    origin = tier.manifest.origin if isinstance(tier, Pack) else Origin(Software())
    names = origin.names()
    stored: dict[tuple[str, str], list[Stored]] = defaultdict(list)
    winners: dict[str, Counter[str]] = defaultdict(Counter)
    unread = 0
    for kind in tier.kinds():
        form, _, target = kind.partition("/")
        for key, data in read_all(tier, kind, damaged) if form in (GRAPHS, FRAMES, TUNING) else ():
            if form == TUNING:
                with suppress(*MALFORMED):
                    winners[target][_DECISIONS[type(json.loads(data))]] += 1
            elif entry := Stored.read(key, data):
                names.setdefault(entry.profile, str(entry.key.profile))
                stored[entry.profile, form].append(entry)
            else:
                unread += 1

    def listed(identity: str, form: str) -> list[dict[str, Any]]:
        entries = sorted(stored[identity, form], key=lambda entry: entry.label)
        return [{"label": entry.label, **entry.document} for entry in entries]

    profiles = [
        {
            "name": name,
            "target": (target := identity.partition(" ")[0]),
            "identity": identity,
            "graphs": listed(identity, GRAPHS),
            "frames": listed(identity, FRAMES),
            "winners": dict(winners[target]),  # their keys do not tell the profiles of one target apart
        }
        for identity, name in names.items()
    ]
    heads = (
        each for kind in tier.kinds() if form_of(kind) == MODULES for each in read_all(tier, kind, damaged)
    )
    modules = [{"key": key, **module.summary} for key, data in heads if (module := Module.from_bytes(data))]
    modules.sort(key=lambda each: (each["builder"], each["name"]))
    return {"sources": sources(origin), "profiles": profiles, "modules": modules, "unread": unread}
