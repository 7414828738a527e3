"""The start of `torchext inspect`: what a pack is for."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchext.cli.result import one_line, size
from torchext.store.entry import ANY

Document = dict[str, Any]
HOLDS_WORDS = "the pack holds the words shown as ***; `unzip -p PACK manifest.json` prints them"


def purpose_lines(
    whole: Document, profiles: Sequence[Document], kernels: Sequence[Document]
) -> Iterator[str]:
    if manifest := whole.get("manifest"):
        everyone = [each["name"] for each in manifest["profiles"]]
        yield from _field("sources", (_source(each, everyone) for each in whole["sources"]), "not recorded")
        if any(each.get("holds_withheld_words") for each in whole["sources"]):
            yield from _field("", [HOLDS_WORDS])
        yield from _field("built for", [", ".join(everyone)])
        builds = (f"{name} {value}" for name, value in manifest["builds"].items() if value)
        yield from _field("built with", [", ".join(builds)])
    if whole["unread"]:
        yield from _field("unread", [f"{whole['unread']} graphs or frames are in another format"])
    for profile in profiles:
        name, target, graphs = (profile[field] for field in ("name", "target", "graphs"))
        yield from ("", one_line(f"{name} ({target})"))
        yield from _field("graphs", _graphs(graphs), "none, so its nodes run Inductor")
        frames = Counter(each["label"] for each in profile["frames"])
        yield from _field("frames", (f"{count} of {function}" for function, count in frames.items()))
        if modules := [each for each in whole["modules"] if each["target"] in (target, ANY)]:
            yield from _field(
                "modules", (f"{m['name']} of {m['builder']}, {size(m['bytes'])}" for m in modules)
            )
        winners = ", ".join(f"{count} {what}" for what, count in sorted(profile["winners"].items()))
        yield from _field("winners", [winners], "none; `torchext run --tune` finds them")
        peaks = {each["label"]: peak for each in whole["sources"] if (peak := each["peak_memory"].get(name))}
        forecasts = (
            f"{size(peak)} forecast" + f" for {label}" * (len(whole["sources"]) > 1)
            for label, peak in peaks.items()
        )
        yield from _field("memory", forecasts, "no forecast")
        slices = [(k["name"], each) for k in kernels for each in k["slices"] if each["target"] == target]
        spilling = sum(bool(each.get("spills")) for _, each in slices)
        yield from _field(
            "kernels", [f"{len(dict(slices))} in {len(slices)} configs, of which {spilling} spill"]
        )


def _source(source: Document, everyone: list[str]) -> str:
    profiles = sorted(source["peak_memory"])
    return f"{source['label']}" + f" (for {', '.join(profiles)})" * (profiles != sorted(everyone))


def _graphs(graphs: Sequence[Document]) -> Iterator[str]:
    """Entries that would read alike are told apart by their guards, or else counted."""
    alike = Counter(each["label"] for each in graphs)
    lines = Counter(
        each["label"]
        + (
            f", if {textwrap.shorten(each['guards'], 80)}"
            if each["guards"] and alike[each["label"]] > 1
            else ""
        )
        + (f"; {len(each['untimed'])} decision(s) not timed" if each["untimed"] else "")
        for each in graphs
    )
    return (line + f" (x{count})" * (count > 1) for line, count in lines.items())


def _field(title: str, items: Iterable[str], otherwise: str = "none") -> Iterator[str]:
    for number, item in enumerate([*filter(None, items)] or [otherwise]):
        yield f"  {'' if number else title:<12}{one_line(item)}"
