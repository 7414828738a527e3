"""--like PACK: the sources that a pack records, read as if they had been typed."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchext.cli.main import Parser
from torchext.cli.result import say
from torchext.cli.source_options import add_source_options, command_of, source_options
from torchext.errors import UsageError
from torchext.store import Pack, open_pack, provenance
from torchext.store.provenance import Contribution
from torchext.targets import Profile, profile_of_identity
from torchext.virtual.command import Command
from torchext.workloads import ModelSource, parse_source

_UNSPELT = re.compile(r"\*\*\*|--option=[^ =]+=<")  # a secret, or an object
_LEFT_OUT = {
    provenance.RECORDING: "what was recorded or tuned on a GPU",
    provenance.LLVM_IR: "its kernels from LLVM IR",
}


class Like(NamedTuple):
    parts: list[tuple[ModelSource | Command, Sequence[Profile]]]
    left_out: list[str]  # what the pack has besides, which no source gives again


def profiles_of(pack: Pack) -> tuple[Profile, ...]:
    requests = pack.manifest.origin.requests
    profiles = [profile for each in requests if (profile := profile_of_identity(each.name, each.identity))]
    if not profiles or len(profiles) < len(requests):
        raise UsageError(f"{pack.name} does not say which GPUs it is for", hint="name them with --arch")
    return tuple(profiles)


def open_like(args: argparse.Namespace) -> Pack:
    defaults = {**vars(_parser().parse_args([])), "lds": None, "wave_size": None}
    shaping = {name for name, default in defaults.items() if getattr(args, name, default) != default}
    if args.source is not None or args.words is not None or shaping - {"allow_writes", "log"}:
        raise UsageError(
            "--like takes the sources and their flags from its pack",
            hint="to change one, type it; `torchext inspect PACK` shows them",
        )
    return open_pack(args.like)


def read_like(pack: Pack, profiles: Sequence[Profile], args: argparse.Namespace) -> Like:
    """Shows all that will run. Whatever can be refused is refused before any of it does."""
    made = pack.manifest.origin.contributions
    left_out = sorted({f"{_LEFT_OUT[each.kind]} in {pack.name}" for each in made if each.kind in _LEFT_OUT})
    wanted: dict[str, tuple[Contribution, list[Profile]]] = {}
    for profile in profiles:
        for label, each in provenance.sources_for(made, profile.identity).items():
            wanted.setdefault(label, (each, []))[1].append(profile)
    if not wanted:
        raise UsageError(
            f"{pack.name} records no command and no model",
            evidence=[f"there is only {what}" for what in left_out] or ["the first release recorded none"],
            hint="give the source itself; `torchext build PACK` builds a pack's kernels for other GPUs",
        )
    say(f"The sources of {pack.name} will run in {os.getcwd()}:")
    for label, (_, own) in wanted.items():
        say(f"  for {', '.join(profile.name for profile in own)}: {label}".replace("\n", "\\n"))
    return Like([(_source(each, args), own) for each, own in wanted.values()], left_out)


def _parser() -> Parser:
    add_source_options(parser := Parser(prog="torchext build", add_help=False))
    return parser


def _source(recorded: Contribution, args: argparse.Namespace) -> ModelSource | Command:
    if _UNSPELT.search(recorded.label):
        raise UsageError(
            f"a pack keeps no secret and no object, so this source is not whole: {recorded.label!r}",
            hint="type it in place of --like; a secret in a variable stays out of the command",
        )
    typed = _parser().parse_args(recorded.flags, argparse.Namespace(words=None, source=None))
    if typed.allow_writes or typed.log:  # no build records these
        raise UsageError(f"a pack may not choose --allow-writes or --log: {recorded.label!r}")
    if recorded.kind == provenance.MODEL:
        command_of(typed)  # refuses a command's flags
        return parse_source(recorded.source, source_options(typed))
    try:
        typed.words = shlex.split(recorded.source)
    except ValueError as error:
        raise UsageError(f"cannot read the command {recorded.source!r}: {error}") from None
    command = command_of(typed)
    assert command
    return replace(command, allow_writes=args.allow_writes, log=args.log)
