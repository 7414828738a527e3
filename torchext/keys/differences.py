"""How two graphs' keys differ, in words that a person can act on."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

from torchext.job import misses
from torchext.job.misses import Miss
from torchext.keys.key import GraphKey
from torchext.keys.options import known_choices, other_options
from torchext.targets import without_registers

_MOST_NAMED = 3
_MOST_OPTIONS = 8  # others follow from the one that was typed, and must not hide it
_difference = partial(Miss, "graph", "")  # its caller knows the name


def differences(here: GraphKey, stored: GraphKey, by_command: bool = False) -> Iterator[Miss]:
    """The most telling difference comes first."""
    for name, build in here.builds.items():
        if build != stored.builds.get(name):
            # Nothing else is comparable between two builds.
            yield _difference(
                misses.OTHER_SOFTWARE[name], f"{name} is {build} here, and was {stored.builds.get(name)}"
            )
            return
    if here.gpu != without_registers(stored.gpu):
        yield _difference(
            misses.OTHER_GPU, f"built for {stored.profile} ({stored.gpu}), not {here.profile} ({here.gpu})"
        )
    # A setting such as autocast changes the graph as well, and is then the cause.
    weights = {item.name for item in here.described if "_parameters[" in item.name}
    is_related = here.family == stored.family or any(item.name in weights for item in stored.described)
    if is_related and (choices := list(known_choices(here.options, stored.options, by_command))):
        yield _difference(misses.OTHER_OPTION, "; ".join(choices))
        return
    options = list(other_options(here.options, stored.options))
    if not stored.stage and (added := sorted(here.options.keys() - stored.options.keys())):
        options = [f"an earlier torchext left {_first_few(added)} out of its key; build it again"]
    graph = _graph_difference(here, stored)
    if graph and not (options and graph.reason == misses.OTHER_MODEL and _same_inputs(here, stored)):
        yield graph
    if options and (is_related or not graph or graph.reason != misses.OTHER_MODEL):
        yield _difference(misses.OTHER_OPTION, _first_few(options, _MOST_OPTIONS))


def in_words(guards: str, key: GraphKey) -> str:
    """Guards number the graph's symbolic sizes; this names them."""
    sizes = {
        f"L['t{n}']": item.name for n, item in enumerate(i for i in key.described if i.dtype == "SymInt")
    }
    named = re.sub(r"L\['t\d+'\]", lambda match: sizes.get(match[0], match[0]), guards)
    return textwrap.shorten(named, 400)


def _graph_difference(here: GraphKey, stored: GraphKey) -> Miss | None:
    if (here.model, here.inputs) == (stored.model, stored.inputs):
        return None
    ours, theirs = ([item for item in key.described if item.shape] for key in (here, stored))
    tensors = _one_sided([short_name(item.name) for item in ours], [short_name(item.name) for item in theirs])
    calls = _one_sided(here.operations, stored.operations) if stored.operations else ""
    if len(ours) != len(theirs):
        return _difference(
            misses.OTHER_MODEL, f"it takes other tensors than the nearest stored graph: {tensors}"
        )
    if here.family != stored.family and (tensors or not any("_parameters[" in item.name for item in ours)):
        evidence = "; ".join(filter(None, [calls, tensors]))
        return _difference(
            misses.OTHER_MODEL, f"no stored graph calls the same operations{evidence and ': '}{evidence}"
        )
    for field, reason in (
        ("dtype", misses.OTHER_DTYPE),
        ("shape", misses.OTHER_SHAPE),
        ("rest", misses.OTHER_INPUT),
    ):
        for mine, its in zip(ours, theirs, strict=True):
            if (value := getattr(mine, field)) != (was := getattr(its, field)):
                is_weight = "_parameters[" in mine.name and field == "shape"
                other = "was" if mine.name == its.name else f"{short_name(its.name)}, in its place, was"
                return _difference(
                    misses.OTHER_MODEL if is_weight else reason,
                    f"{short_name(mine.name)} is {value} here, and {other} {was}",
                )
    if here.model == stored.model:
        return _difference(
            misses.OTHER_INPUT, "an input that is no tensor differs, or what kind of tensor one is"
        )
    detail = "it computes something else than the stored graph with the same inputs"
    return _difference(
        misses.OTHER_MODEL, f"{detail}: {calls or tensors or 'an argument or a constant differs'}"
    )


def short_name(name: str) -> str:
    return re.sub(r"\._(modules|parameters|buffers)", "", name)


def _one_sided(here: Sequence[str], stored: Sequence[str]) -> str:
    sides = {"only here": (here, set(stored)), "only there": (stored, set(here))}
    found = {where: [name for name in ours if name not in theirs] for where, (ours, theirs) in sides.items()}
    return "; ".join(f"{_first_few(names)} {where}" for where, names in found.items() if names)


def _first_few(items: list[str], most: int = _MOST_NAMED) -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return ", ".join(items[:most] + more)


def _same_inputs(here: GraphKey, stored: GraphKey) -> bool:
    return here.inputs == stored.inputs and here.family == stored.family
