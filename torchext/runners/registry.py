"""Finds a runner by name, and takes a request through detection to a plan."""

import argparse
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from torchext import settings
from torchext.errors import UnsupportedError, UsageError, did_you_mean
from torchext.redaction import redact_value
from torchext.runners.model import Plan, Request, Runner
from torchext.runners.packs import check_packs
from torchext.runners.system import System, describe, detect
from torchext.runners.tuning import Tuning

_GROUP = "torchext.runners"
_BUILT_IN = {
    "command": "torchext.runners.command:Command",
    "vllm": "torchext.runners.inference:Vllm",
    "sglang": "torchext.runners.inference:Sglang",
    "primus": "torchext.runners.primus.runner:Primus",
    "neuron": "torchext.runners.neuron.runner:Neuron",
}

Packs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def load_runner(name: str) -> Runner[Any]:
    """The runner called `name`. No other is imported, and no package can replace a built-in one."""
    known = {key: EntryPoint(key, value, _GROUP) for key, value in _BUILT_IN.items()}
    if name not in known:
        known = {point.name: point for point in entry_points(group=_GROUP)} | known
    if name not in known:
        name = redact_value("", name)
        plain = f"a plain command goes after --, as in: torchext run -- {name} ..."
        raise UsageError(
            f"unknown runner {name!r}",
            evidence=[f"runners: {', '.join(sorted(known))}"],
            hint=" ".join(filter(None, [did_you_mean(name.lower(), known), plain])),
        )
    try:
        runner = known[name].load()()
        if not isinstance(runner, Runner):
            raise TypeError("it is not a subclass of torchext.runners.Runner")
    except Exception as error:
        raise UnsupportedError(
            f"the runner {name!r} cannot be loaded",
            evidence=[f"{known[name].value}: {type(error).__name__}: {error}"],
            hint="reinstall the package that provides it",
        ) from error
    return runner


def plan(
    runner: str,
    args: Sequence[str | os.PathLike[str]] = (),
    *,
    packs: Packs = (),
    strict: bool = False,
    skip_tracing: bool = False,
    tune: bool = False,
    system: System | None = None,
    **options: Any,
) -> Plan:
    """What `torchext run RUNNER -- ARGS` would do. `options` are the runner's own, such as `job`."""
    if isinstance(args, str):
        raise UsageError("the arguments are one string, and no shell will split it", hint="pass a list")
    chosen = load_runner(runner)
    system = system or detect()
    request = Request(tuple(map(str, args)), choose_packs(packs, system), strict, _complete(chosen, options))
    asked = {settings.SKIP_TRACING: "1"} if skip_tracing else {}
    is_strict = tune and (strict or settings.parse_flag(settings.STRICT, system.setting(settings.STRICT)))
    if tuning := Tuning.of(request.local_packs, is_strict) if tune else None:
        asked |= tuning.variables
    system = replace(system, environ={**system.environ, **asked})  # a runner passes them on as the user's own
    made = chosen.plan(request, system, chosen.detect(request, system))
    for name, value in asked.items():
        made.set(
            name,
            value,
            "stored frames take the place of traces" if name == settings.SKIP_TRACING else "for --tune",
        )
    if tuning:
        if made.remote or settings.PACKS not in made.variables:
            raise UsageError(
                "this run cannot be tuned from here", hint="give --tune to a run on one AMD node"
            )
        made.tuning = tuning
        made.notes.append(f"the results of tuning go into {tuning.pack}")
    if system.assumed and not made.remote:
        made.lack(f"{describe(system.named)}: it has {describe(system.found)}", "run this on such a node")
    if settings.PACKS in made.variables:
        check_packs(made, request)
    return made


def choose_packs(packs: Packs, system: System) -> tuple[str, ...]:
    """The named packs, or else those in TORCHEXT_PACKS, as they are called from any directory."""
    named = [packs] if isinstance(packs, str | os.PathLike) else list(packs)
    if not all(map(os.fspath, named)):
        raise UsageError("the name of a pack is empty", hint="give a path or a URL")
    chosen = named or settings.split_packs(system.setting(settings.PACKS))
    return tuple(settings.join_packs([pack]) for pack in chosen)


def _complete(runner: Runner[Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the defaults of those that were left out."""
    actions = declared_options(runner)
    for name in options.keys() - actions.keys():
        raise UsageError(f"unknown option {name!r}", hint=f"the runner takes {', '.join(actions) or 'none'}")
    for name, action in actions.items():
        value = options.get(name)
        if value is None and action.required:
            raise UsageError(f"the option {name!r} is required", hint=action.help)
        if value is not None and action.choices and value not in action.choices:
            raise UsageError(f"{name} is {value!r}", hint=f"choose {', '.join(map(str, action.choices))}")
    return {name: action.default for name, action in actions.items()} | options


def declared_options(runner: Runner[Any]) -> dict[str, argparse.Action]:
    parser = argparse.ArgumentParser(add_help=False)
    runner.add_arguments(parser)
    return {action.dest: action for action in parser._actions}
