"""torchext verify: is a pack intact and complete, and would a node compile anything?"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchext.cli.build import describe_refusals, describe_run
from torchext.cli.like import Like, open_like, profiles_of, read_like
from torchext.cli.result import Result, one_line, table
from torchext.cli.source_options import (
    access_of,
    add_access,
    add_like,
    add_source_options,
    command_of,
    source_options,
)
from torchext.errors import UsageError
from torchext.gpu.reads import folded
from torchext.job.misses import advice
from torchext.processes import job_count
from torchext.rehearsal.command import Command
from torchext.targets import Profile, Software, parse_archs
from torchext.workloads import ModelSource, SourceOptions, parse_source

if TYPE_CHECKING:
    from torchext.building.verify import Start
    from torchext.store import Pack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PACK [OPTION ...] [SOURCE | --like PACK | -- COMMAND ...]"
    parser.add_argument("pack", metavar="PACK", help="a path or a URL")
    parser.add_argument(
        "source",
        metavar="SOURCE",
        nargs="?",
        help="file.py:factory, module:factory or hf:NAME, to start from the pack; this runs the pack's code",
    )
    parser.add_argument(
        "--arch", action="append", help="GPUs, targets or profile files (default: those of the pack)"
    )
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help="runs at a time (default: one a core)")
    add_like(parser)
    add_source_options(parser)
    add_access(parser)


def run(args: argparse.Namespace) -> Result:
    from torchext.building.sources import contribution_of
    from torchext.building.verify import start_from
    from torchext.cli.display import show_progress
    from torchext.store import open_pack
    from torchext.store.verification import verify_pack
    from torchext.targets.installed import local_software

    jobs = job_count(args.jobs)
    access = access_of(args)
    like = None if args.like is None else open_like(args)
    source = None if like else _source(args)
    profiles = parse_archs(args.arch) if args.arch else ()
    pack = open_pack(args.pack)
    parts, left_out = Like([], [])
    if like:  # a GPU that the pack has lost since must fail it
        profiles = profiles or tuple(dict.fromkeys([*profiles_of(pack), *profiles_of(like)]))
        parts, left_out = read_like(like, profiles)
    with show_progress() as progress:
        verdict = verify_pack(pack, profiles, progress)
        if not (source or like):
            return Result(verdict.to_json(), verdict.lines(), int(not verdict.ok))
        profiles = profiles or profiles_of(pack)
        runs = [
            (each, start_from(pack, each, own, progress, access, jobs))
            for each, own in ([(source, profiles)] if source else parts)
        ]

    here = local_software()
    problems = list(_other_software(here, pack, profiles))
    ok = verdict.ok and not problems and all(start.ok for _, starts in runs for start in starts)
    unchecked = [f"not checked: {what}" for what in left_out]
    document = {
        **verdict.to_json(),
        "ok": ok,
        "problems": [*verdict.problems, *problems],
        "notes": [*verdict.notes, *unchecked],
        "source": "; ".join(each.label for each, _ in runs),
        "gpu": "virtual",
        "builds": here.to_json(),
        "starts": [{**start.to_json(), "source": each.label} for each, starts in runs for start in starts],
    }
    lines = [*verdict.lines(), *(f"  problem: {problem}" for problem in problems), ""]
    for each, starts in runs:
        lines += [one_line(contribution_of(each).label)] if runs[1:] else []
        lines += _counts(starts)
        lines += [*(line for start in starts for line in _remarks(start))]
        lines += [*describe_refusals([start.run for start in starts]), ""]
    outcomes = "; ".join(f"{each.label} {_outcome(starts)}" for each, starts in runs)
    lines += [
        *unchecked,
        one_line(f"{'passed' if ok else 'FAILED'}: {outcomes}"),
        "The GPU was virtual.",
        f"This holds for torch {here.torch}, Triton {here.triton} and {here.python}.",
    ]
    return Result(document, lines, int(not ok))


def _source(args: argparse.Namespace) -> ModelSource | Command | None:
    options, command = source_options(args), command_of(args)
    if args.source is None and command is None and options != SourceOptions():
        raise UsageError("the flags that describe a model need a SOURCE", hint="torchext verify PACK SOURCE")
    return command if args.source is None else parse_source(args.source, options)


def _other_software(here: Software, pack: "Pack", profiles: tuple[Profile, ...]) -> Iterator[str]:
    for what, ours, theirs in here.differences(pack.manifest.software):
        yield f"it was built with {what} {theirs}, and this machine has {ours}"
    for profile in profiles:
        for what, ours, theirs in here.differences(profile.software):
            yield f"{profile.name} has {what} {theirs}, and this machine {ours}: verify in the nodes' image"


def _counts(starts: list["Start"]) -> list[str]:
    rows = []
    for start in starts:
        seen = start.stats
        counts = (seen.graph_hits, sum(seen.graph_misses.values()), seen.hits, sum(seen.misses.values()))
        rows.append((start.profile.name, start.profile.target, *counts))
    return table(("GPU", "target", "graphs hit", "missed", "kernels hit", "missed"), rows, left=2)


def _remarks(start: "Start") -> Iterator[str]:
    name = start.profile.name
    yield f"{name}: {describe_run(start.run)}"
    if not start.run.fits:
        yield f"{name}: warning: {start.run.shortage}"
    if frames := start.stats.frame_hits + sum(start.stats.frame_misses.values()):
        yield f"{name}: with --skip-tracing, {start.stats.frame_hits} of {frames} frames need no trace"
    if modules := start.stats.module_hits + sum(start.stats.module_misses.values()):
        yield f"{name}: {start.stats.module_hits} of {modules} modules need no compiler"
    yield from (f"{name}: {line}" for line in advice(start.stats.details, start.stats.frame_details, name))
    yield from (f"{start.profile.name}: not checked: {note}" for note in folded(start.notes))


def _outcome(starts: list["Start"]) -> str:
    missing = [start.profile.name for start in starts if not start.ok]
    return f"would compile on {', '.join(missing)}" if missing else "starts without compiling"
