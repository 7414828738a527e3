"""How two keys differ: as data, and in one sentence for each part."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchext.job.misses import Reason
from torchext.keys import options
from torchext.keys.key import FRAME, Key
from torchext.keys.withholding import TORCHS, WITHHELD
from torchext.targets import without_registers

_MOST_NAMED = 3
_MOST_OPTIONS = 8  # others follow from the one that was typed, and must not hide it
_SOFTWARE = {"torch": Reason.OTHER_TORCH, "Triton": Reason.OTHER_TRITON, "Python": Reason.OTHER_PYTHON}
_OF_INPUTS = {"dtype": Reason.OTHER_DTYPE, "shape": Reason.OTHER_SHAPE, "rest": Reason.OTHER_INPUT}


class Change(NamedTuple):
    """One named part, with its value on each side. None stands for no value."""

    part: str
    here: str | None
    was: str | None

    def __str__(self) -> str:
        values = [each for each in (self.here, self.was) if each is not None]
        if not any(each.startswith("#") or WITHHELD.search(each) for each in values):
            return f"{self.part} is {self.here or 'unset'} here, and was {self.was or 'unset'}"
        return (
            f"{self.part} {'is new' if self.was is None else 'is gone' if self.here is None else 'differs'}"
        )


class Difference(NamedTuple):
    reason: Reason
    detail: str
    flags: str = ""  # what the build of a factory or an hf: model must be told


def changes(here: Mapping[str, str], stored: Mapping[str, str]) -> list[Change]:
    return [
        Change(name, here.get(name), stored.get(name))
        for name in dict.fromkeys([*here, *stored])
        if here.get(name) != stored.get(name)
    ]


def differences(here: Key, stored: Key) -> Iterator[Difference]:
    """The most telling comes first."""
    for change in changes(here.builds, stored.builds):  # nothing else is comparable between two builds
        yield Difference(_SOFTWARE[change.part], str(change))
        return
    if here.gpu != without_registers(stored.gpu):
        detail = f"built for {stored.profile} ({stored.gpu}), not {here.profile} ({here.gpu})"
        yield Difference(Reason.OTHER_GPU, detail)
    # A setting such as autocast changes the graph as well, and is then the cause.
    weights = {item.name for item in here.described if item.is_weight}
    is_related = here.family == stored.family or any(item.name in weights for item in stored.described)
    if is_related and (choices := list(_choices(here.options, stored.options))):
        yield from choices
        return
    settings = _settings(here, stored)
    if here.stage == FRAME and here.model != stored.model:
        yield Difference(Reason.OTHER_SOURCE, "its code has changed")
        return
    graph = _graph_difference(here, stored)
    is_other_model = graph is not None and graph.reason is Reason.OTHER_MODEL
    if graph and not (
        settings and is_other_model and (here.inputs, here.family) == (stored.inputs, stored.family)
    ):
        yield graph
    if settings and (is_related or not is_other_model):
        yield Difference(Reason.OTHER_OPTION, first_few(settings, _MOST_OPTIONS))


def nearest(pairs: Iterable[tuple[Key, Key]]) -> list[Difference]:
    """How the two keys differ that are most alike. Each pair has this process's first."""

    def distance(here: Key, stored: Key) -> tuple[tuple[bool, bool, int, int], list[Difference]]:
        found = list(differences(here, stored))
        is_far = any(each.reason in (Reason.OTHER_MODEL, Reason.OTHER_SOURCE) for each in found)
        # A flag hides all else, so an evaluation's graph would seem near whatever its sizes.
        shapes = ([item.shape for item in key.described] for key in (here, stored))
        hides_more = any(each.flags for each in found) and next(shapes) != next(shapes)
        return (is_far, hides_more, len(found), sum(len(each.detail) for each in found)), found

    return min(distance(*pair) for pair in pairs)[1]


def _choices(here: options.Options, stored: options.Options) -> Iterator[Difference]:
    """Those that a build has a flag for, and the precision. Each changes much else in a key."""
    if (is_on := options.has_gradients(here)) != options.has_gradients(stored):
        change = Change("grad mode", *(("on", "off") if is_on else ("off", "on")))
        yield Difference(Reason.OTHER_OPTION, str(change), f"it was built with{'out' * is_on} --train")
    for part, flag, read in (
        ("the mode", "--mode", options.mode_of),
        ("autocast", "--autocast", options.autocast_of),
    ):
        if (change := Change(part, read(here), read(stored))).here != change.was:
            wanted = f"with {flag} {change.here}" if change.here else f"without {flag}"
            yield Difference(Reason.OTHER_OPTION, str(change), f"build it {wanted}")
    change = Change("torch.set_float32_matmul_precision", *map(options.precision_of, (here, stored)))
    if change.here != change.was:
        yield Difference(Reason.OTHER_OPTION, str(change), "make the same call in the factory")


def _settings(here: Key, stored: Key) -> list[str]:
    if not stored.stage and (added := sorted(here.options.keys() - stored.options.keys())):
        return [f"an earlier torchext left {first_few(added)} out of its key; build it again"]
    sides = ({name: TORCHS.withhold(text) for name, text in key.options.items()} for key in (here, stored))
    found = sorted(changes(*sides))

    def is_echo(name: str) -> bool:
        return name in options.ECHOES and any(
            other.part != name and other.part.startswith(options.ECHOES[name]) for other in found
        )

    return [str(each._replace(part=options.as_typed(each.part))) for each in found if not is_echo(each.part)]


def _graph_difference(here: Key, stored: Key) -> Difference | None:
    if (here.model, here.inputs) == (stored.model, stored.inputs):
        return None
    ours, theirs = ([item for item in key.described if item.shape] for key in (here, stored))
    tensors = _one_sided([short_name(item.name) for item in ours], [short_name(item.name) for item in theirs])
    calls = _one_sided(here.operations, stored.operations) if stored.operations else ""
    if len(ours) != len(theirs):
        return Difference(
            Reason.OTHER_MODEL, f"it takes other tensors than the nearest stored graph: {tensors}"
        )
    if here.family != stored.family and (tensors or not any(item.is_weight for item in ours)):
        evidence = "; ".join(filter(None, [calls, tensors]))
        detail = f"no stored graph calls the same operations{evidence and ': '}{evidence}"
        return Difference(Reason.OTHER_MODEL, detail)
    for field, reason in _OF_INPUTS.items():
        for mine, its in zip(ours, theirs, strict=True):
            if (value := getattr(mine, field)) != (was := getattr(its, field)):
                other = "was" if mine.name == its.name else f"{short_name(its.name)}, in its place, was"
                return Difference(
                    Reason.OTHER_MODEL if mine.is_weight and field == "shape" else reason,
                    f"{short_name(mine.name)} is {value} here, and {other} {was}",
                )
    if here.model == stored.model:
        return Difference(
            Reason.OTHER_INPUT, "an input that is no tensor differs, or what kind of tensor one is"
        )
    detail = "it computes something else than the stored graph with the same inputs"
    return Difference(
        Reason.OTHER_MODEL, f"{detail}: {calls or tensors or 'an argument or a constant differs'}"
    )


def in_words(guards: str, key: Key) -> str:
    """Guards number the graph's symbolic sizes; this names them."""
    sizes = {
        f"L['t{n}']": item.name for n, item in enumerate(i for i in key.described if i.dtype == "SymInt")
    }
    named = re.sub(r"L\['t\d+'\]", lambda match: sizes.get(match[0], match[0]), guards)
    return textwrap.shorten(named, 400)


def short_name(name: str) -> str:
    return re.sub(r"\._(modules|parameters|buffers)", "", name)


def first_few(found: Iterable[object], most: int = _MOST_NAMED, between: str = ", ") -> str:
    items = [*map(str, found)]
    return between.join(items[:most] + ([f"and {len(items) - most} more"] if items[most:] else []))


def _one_sided(here: Sequence[str], stored: Sequence[str]) -> str:
    sides = {"only here": (here, set(stored)), "only there": (stored, set(here))}
    found = {where: [name for name in ours if name not in theirs] for where, (ours, theirs) in sides.items()}
    return "; ".join(f"{first_few(names)} {where}" for where, names in found.items() if names)
