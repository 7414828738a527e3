"""What a compile took from outside the graph's key. An entry keeps a text for each, and a node compares them.

The compile is watched, so the list holds what it used, and a node needs no compile to check it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch

from torchext.graphs import inspection, operators, replacements
from torchext.graphs.description import account_for, accounting, custom_overloads
from torchext.graphs.layouts import fake_calls
from torchext.keys.values import Opaque
from torchext.needs import private
from torchext.observation import Ran, observing

Depends = Mapping[str, str]  # by a place, as in `replacements`, or by an aspect and an operator's name
_ASPECTS: dict[str, Callable[[Any], str | None]] = {
    "effect": operators.effects,
    "Python": operators.python_of,
    "fallback": operators.fallback,
}
_OVERRIDDEN = "ATen's kernels in Python"
_OPERATORS = "operators"


class Dependencies:
    """Of one graph, from its key to its entry."""

    def __init__(self) -> None:
        self._ran, self._tracing = Ran(), ExitStack()
        self._accounted: set[CodeType] = set()
        self._operators: set[Any] = set()
        self._found: dict[str, str] = {}

    def accounting(self) -> AbstractContextManager[None]:
        """Around the making of the key."""
        return accounting(self._accounted)

    def start_trace(self, gm: Any) -> None:
        """AOTAutograd is about to run."""
        for node in inspection.all_nodes(gm):  # it may drop a call, or decompose it unseen
            self._add(node.target)
        self._add(*(operators.by_name(f"aten.{name}") for name in inspection.operations(gm)))
        self._tracing.enter_context(fake_calls(lambda operator, _: self._operators.add(operator)))
        self._tracing.enter_context(observing(self._ran))

    def stop_trace(self) -> None:
        self._tracing.close()

    def check_trace(self) -> None:
        """Raises `Opaque` if it ran Python that nothing stands for. A lowered graph shows what that did."""
        self.stop_trace()
        with self.accounting():
            for value in _settings():
                if hasattr(value, "uuid"):  # which is in the key
                    account_for(value)
            places = replacements.places_read(self._ran.torchs)
            found = {place: replacements.at(place) for place in places} | replacements.in_the_compilers(
                replacements.TRACERS
            )
            self._found = replacements.described(found)
            self._describe_operators()
        for code in self._ran.foreign.keys() - self._accounted:
            raise Opaque(f"{inspection.code_name(code)}, which torch runs while it traces")
        self._found[_OVERRIDDEN] = operators.overridden()

    @contextmanager
    def compiling(self, gm: Any) -> Iterator[None]:
        """Around Inductor's work on `gm`."""
        self._add(*(node.target for node in inspection.all_nodes(gm)))
        with operators.adding_fallbacks():
            yield

    def recorded(self) -> dict[str, str]:
        """Raises `Opaque`."""
        self._describe_operators()
        return self._found | replacements.described(replacements.in_the_compilers(replacements.INDUCTOR))

    def _add(self, *targets: Any) -> None:
        for target in targets:
            if isinstance(target, torch._ops.OpOverloadPacket):
                self._add(*(getattr(target, name) for name in target.overloads()))
            elif isinstance(target, torch._ops.OpOverload):
                self._operators.add(target)

    def _describe_operators(self) -> None:
        names = sorted(map(str, self._operators))
        self._found |= {name: text for name, text in _of_operators(names) if text}
        self._found[_OPERATORS] = " ".join(names)


def first_changed(depends: Depends, replaced: Iterable[str]) -> str | None:
    """In words. `replaced` are the places that count although it does not list them."""
    try:
        for place in sorted({*replaced, *(name for name in depends if ":" in name)}):
            # A module that is not imported is as torch made it.
            if (value := replacements.at(place)) is None and not depends.get(place, "").startswith("#"):
                continue
            if (text := replacements.describe(place, value)) != (was := depends.get(place, "")):
                here, was = (
                    each if each.startswith("#") or "#" not in text + was else "" for each in (text, was)
                )
                return _in_words(place.replace(":", "."), here, was, "replaced")
        for name, state in _of_operators(depends.get(_OPERATORS, "").split()):
            if state is not None and state != (was := depends.get(name, "")):
                return _in_words(f"the {name}", state, was, "registered")
    except Opaque as error:
        return f"this process has {error}"
    if _OVERRIDDEN in depends and (text := operators.overridden()) != depends[_OVERRIDDEN]:
        return f"{_OVERRIDDEN} are {text or 'none'} here, and were {depends[_OVERRIDDEN] or 'none'}"
    return None


def is_unusual(gm: Any) -> bool:
    """For an entry that lists nothing: whether this process has changed what a compile of `gm` may use."""
    for each in (each for node in inspection.all_nodes(gm) for each in custom_overloads(node.target)):
        takes_tensors = any("Tensor" in str(argument.type) for argument in each._schema.arguments)
        if operators.effects(each) or operators.fallback(each) or not takes_tensors:
            return True
    return bool(
        replacements.among_the_operations() or replacements.in_the_compilers() or operators.overridden()
    )


def _of_operators(names: list[str]) -> Iterator[tuple[str, str | None]]:
    for name in names:
        if operator := operators.by_name(name):  # an absent one is Inductor's own, or is in the key
            yield from ((f"{aspect} of {name}", text(operator)) for aspect, text in _ASPECTS.items())


def _in_words(what: str, here: str, was: str, how: str) -> str:
    if here and was:
        return f"{what} has changed"
    return f"{what} is {how} here, and was not" if here else f"{what} was {how}, and is not here"


def _settings() -> Iterator[Any]:
    for config in map(private, ("_inductor.config", "_functorch.config")):
        for value in (getattr(config, name) for name in config._config if re.search("pass|custom|_fn", name)):
            yield from value if isinstance(value, list | tuple) else [value]
