"""--like PACK: the sources that a pack records, read as if they had been typed."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from torchext.cli.parser import Parser
from torchext.cli.purpose import HOLDS_WORDS
from torchext.cli.result import one_line, say
from torchext.cli.source_options import add_source_options, command_of, source_options
from torchext.errors import UsageError
from torchext.redaction import WITHHELD
from torchext.rehearsal.command import Command
from torchext.store import Pack, open_pack, provenance
from torchext.store.provenance import Contribution
from torchext.targets import Profile, profile_of_identity
from torchext.workloads import ModelSource, parse_source

_OBJECT = re.compile(r"--option=[^ =]+=<")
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
    if args.source is not None or args.words is not None or shaping:
        raise UsageError(
            "--like takes the sources and their flags from its pack",
            hint="to change one, type it; `torchext inspect PACK` shows them",
        )
    return open_pack(args.like)


def read_like(pack: Pack, profiles: Sequence[Profile]) -> Like:
    """Shows all that will run. Whatever can be refused is refused before any of it does."""
    made = pack.manifest.origin.contributions
    left_out = sorted({f"{_LEFT_OUT[each.kind]} in {pack.name}" for each in made if each.kind in _LEFT_OUT})
    wanted: dict[str, tuple[Contribution, list[Profile]]] = {}
    for profile in profiles:
        sources = {each.as_typed().label: each for each in provenance.sources_for(made, profile.identity)}
        for typed, each in sources.items():
            wanted.setdefault(typed, (each, []))[1].append(profile)
    if not wanted:
        raise UsageError(
            f"{pack.name} records no command and no model",
            evidence=[f"there is only {what}" for what in left_out] or ["the first release recorded none"],
            hint="give the source itself; `torchext build PACK` builds a pack's kernels for other GPUs",
        )
    say(f"The sources of {pack.name} will run in {os.getcwd()}:")
    for each, own in wanted.values():
        say(f"  for {', '.join(profile.name for profile in own)}: {each.label}".replace("\n", "\\n"))
    parts = [(_source(each), own) for each, own in wanted.values()]
    if any(each.typed for each, _ in wanted.values()):
        say(f"  {HOLDS_WORDS}")
    return Like(list(parts), left_out)


def _parser() -> Parser:
    """It lacks the sandbox's flags, so a pack cannot choose those."""
    add_source_options(parser := Parser(prog="torchext build", add_help=False))
    return parser


def _check_whole(recorded: Contribution) -> None:
    if _OBJECT.search(recorded.label):
        raise UsageError(
            f"a pack keeps no object, so this source is not whole: {recorded.label!r}",
            hint="type it in place of --like",
        )
    if WITHHELD in recorded.as_typed().label and not recorded.is_recorded:
        words = shlex.split(recorded.source) if recorded.kind == provenance.COMMAND else [recorded.source]
        words += recorded.flags
        raise UsageError(
            f"a pack keeps no secret, nor a word that may be one, so this is not whole: {recorded.label!r}",
            evidence=[
                one_line(f"word {index + 1} was withheld: {' '.join(words[max(index - 1, 0) : index + 1])}")
                for index, word in enumerate(words)
                if WITHHELD in word
            ],
            hint="type the source in place of --like. For the next time, give a secret in a variable; "
            "if these words are none, build with --record-command, which keeps them in the pack",
        )


def _source(recorded: Contribution) -> ModelSource | Command:
    whole = recorded.as_typed()
    try:
        words = shlex.split(whole.source) if recorded.kind == provenance.COMMAND else None
    except ValueError as error:
        raise UsageError(f"cannot read the command {recorded.source!r}: {error}") from None
    _check_whole(recorded)
    typed = _parser().parse_args(whole.flags, argparse.Namespace(words=words, source=None))
    command = command_of(typed)  # for a model, it refuses a command's flags
    return command or parse_source(whole.source, source_options(typed))
