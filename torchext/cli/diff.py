"""torchext pack diff OLD NEW: it exits with 0 for the same, 1 for a difference and 2 for trouble."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

from torchext.cli.result import Result, one_line
from torchext.contents.comparison import CAME, CHANGED, SECTIONS, WENT, Change, compare
from torchext.errors import Explained, PackError
from torchext.progress import Progress
from torchext.store import open_pack

_SIGNS = {CAME: "+", WENT: "-", CHANGED: "~"}


def run(args: argparse.Namespace, progress: Progress) -> Result:
    try:
        old, new = open_pack(args.old), open_pack(args.new)
        changes = compare(old, new)
    except Exception as raised:  # a 1 would be taken for an answer
        error = raised if isinstance(raised, Explained) else PackError(f"{type(raised).__name__}: {raised}")
        error.exit_code = 2
        raise error from None
    document = {"old": old.name, "new": new.name, "same": not changes, "changes": [*map(asdict, changes)]}
    held = [{*pack.manifest.profiles, *pack.manifest.targets} for pack in (old, new)]
    lines = [f"--- {old.name}", f"+++ {new.name}", *_lines(changes, held[0] ^ held[1])] if changes else []
    return Result(document, lines, int(bool(changes)))


def _lines(changes: Sequence[Change], one_sided: set[str]) -> Iterator[str]:
    """What came or went with a whole GPU is only counted."""
    for section, group in groupby(changes, key=lambda each: each.section):
        if section in ("builds", "profiles", "sources"):
            yield section
            yield from _facts(list(group))
            continue
        for where, part in groupby(group, key=lambda each: each.where):
            found = list(part)
            title = "kernel configs" if section == "kernels" else section
            yield one_line(f"{title}{where and ' for '}{where}: {_totals(found)}")
            if section in SECTIONS and not (where in one_sided and len({c.change for c in found}) == 1):
                yield from _listed(found)


def _facts(changes: list[Change]) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for each in changes:
        places.setdefault(": ".join(filter(None, _line(each))), []).extend(
            [each.where] if each.section == "sources" else []
        )
    for line, profiles in places.items():
        yield "  " + one_line(f"{line} (for {', '.join(profiles)})" if profiles else line)


def _totals(changes: list[Change]) -> str:
    counts = {word: sum(each.change == word for each in changes) for word in _SIGNS}
    for field, more, less in (("spills", "more", "fewer"), ("occupancy", "higher", "lower")):
        pairs = [[(side or {}).get(field) for side in (each.old, each.new)] for each in changes]
        steps = [now - was for was, now in pairs if was is not None and now is not None]
        counts[f"with {more} {field}"] = sum(step > 0 for step in steps)
        counts[f"with {less} {field}"] = sum(step < 0 for step in steps)
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def _listed(changes: list[Change]) -> Iterator[str]:
    """A graph's name is long, so the reason gets a line of its own."""
    for (line, why), count in Counter(map(_line, changes)).items():
        times = f" (x{count})" * (count > 1)
        if changes[0].section == "kernels" or not why:
            yield f"  {line}{why and ': '}{why}{times}"
        else:
            yield from (f"  {line}{times}", f"      {why}")


def _line(each: Change) -> tuple[str, str]:
    spills = (each.new or {}).get("spills") if each.change == CAME else None
    why = f"spills {spills}" if spills else each.detail
    return one_line(f"{_SIGNS[each.change]} {each.name}"), one_line(why)
