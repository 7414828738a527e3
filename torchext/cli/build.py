"""torchext build: a command, a model, an LLVM IR file, or the recipes in a cache or a pack."""

import argparse
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from torchext import settings
from torchext.building.kernels import compile_llvm_ir
from torchext.building.prebuild import build
from torchext.building.report import BuildReport, RunReport
from torchext.building.sources import Source
from torchext.cli.display import show_progress
from torchext.cli.like import open_like, profiles_of, read_like
from torchext.cli.result import Result, size, table
from torchext.cli.source_options import (
    access_of,
    add_access,
    add_like,
    add_source_options,
    command_of,
    source_options,
)
from torchext.compiler.foreign_ir import ForeignIr
from torchext.errors import UsageError
from torchext.gpu.reads import folded
from torchext.inductor.fleet import fleet
from torchext.store import open_tier
from torchext.store.writing import output_path
from torchext.targets import Profile
from torchext.workloads import SourceOptions, parse_source

_SOURCES = "file.py:factory, module:factory, hf:NAME, an .ll file, a cache or a pack"
_NOTES_SHOWN = 20
_KERNELS_SHOWN = 10
_LISTED = 3
_LONGEST_NAME = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SOURCE | --like PACK | -- COMMAND ...)"
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        nargs="?",
        help=_SOURCES,
    )
    add(
        "--arch", action="append", metavar="LIST", help="GPUs, targets or profile files, such as mi250,mi300x"
    )
    add(
        "-o",
        "--output",
        metavar="PACK",
        help="the pack to write or add to; an .ll file may also go to a .hipfb file",
    )
    add("--codegen", metavar="NAME", help=f"{', '.join(settings.CODEGENS)} (default: auto)")
    add("-j", "--jobs", type=int, metavar="N", help="compile processes (default: one a core)")
    add("--ray", metavar="ADDRESS", help="compile on this Ray cluster")
    add("--shard", type=_shard, metavar="I/N", help="build part I of N, counted from 0, for `pack merge`")
    add(
        "--record-command",
        action="store_true",
        help="keep every word of the command in the pack, secrets too, so that --like can run it",
    )
    add_like(parser)
    add_source_options(parser)
    add_access(parser)
    add = parser.add_argument_group(".ll sources").add_argument
    add("--lds", type=int, metavar="BYTES", help="the dynamic LDS that a launch must give")
    add("--wave-size", type=int, metavar="N", help="the wave size that the IR was lowered for")


def run(args: argparse.Namespace) -> Result:
    parts: Sequence[tuple[Source, Sequence[Profile]]]
    access = access_of(args)
    if args.like is None:
        profiles, left_out = fleet(args.arch), list[str]()
        parts = [(_source(args), profiles)]
    else:
        pack = open_like(args)
        profiles = fleet(args.arch) if args.arch else profiles_of(pack)
        parts, left_out = read_like(pack, profiles)
    as_bundle = bool(args.output) and args.output.lower().endswith(".hipfb")
    if as_bundle and not isinstance(parts[0][0], ForeignIr):
        raise UsageError("a .hipfb file holds one kernel", hint="write a pack, such as model.pack")
    how = {name: getattr(args, name) for name in ("codegen", "jobs", "ray", "shard")}
    with show_progress() as progress:
        report = build(
            parts, None if as_bundle else args.output, access, args.record_command, progress=progress, **how
        )
    report = replace(report, notes=(*(f"no source gives {what} again" for what in left_out), *report.notes))
    if as_bundle:  # its slices are in the cache now
        given = {"lds": args.lds, "wave_size": args.wave_size, "codegen": args.codegen}
        with output_path(args.output) as path:
            compile_llvm_ir(os.path.expanduser(args.source), archs=profiles, **given).save(path)
        report = replace(report, output=Path(args.output))
    return Result(report.to_json(), lines(report))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1")
    return int(match[1]), int(match[2])


def _source(args: argparse.Namespace) -> Source:
    if (command := command_of(args)) is None and args.source is None:
        raise UsageError(
            "the following arguments are required: SOURCE, or -- and a command", hint="torchext build --help"
        )
    name, options = args.source or "", source_options(args)
    is_ir = name.lower().endswith((".ll", ".llir", ".bc"))
    if not is_ir and (args.lds, args.wave_size) != (None, None):
        raise UsageError("--lds and --wave-size are for .ll sources")
    if command:
        return command
    path = Path(os.path.expanduser(name))
    is_store = "://" in name or (path.exists() and path.suffix != ".py")
    if not (is_ir or is_store):
        if ":" not in name and path.suffix != ".py":
            raise UsageError(f"there is no file or directory {name}", hint=f"a SOURCE is {_SOURCES}")
        return parse_source(name, options)
    if options != SourceOptions.parse():
        raise UsageError(f"{path.name} is not a model, so the flags that say how to call one do not apply")
    if is_ir and (args.shard or args.ray):
        raise UsageError("--shard and --ray are not for one .ll file")
    return ForeignIr.read(path, wave_size=args.wave_size, lds=args.lds) if is_ir else open_tier(name)


def describe_run(run: RunReport) -> str:
    ranks = f"traced ranks {', '.join(map(str, run.ranks))} of {run.world_size}" if run.world_size > 1 else ""
    ending = run.ending + (f", at step {run.steps}" if run.steps else "")
    return "; ".join(
        filter(None, [f"peak memory {size(run.peak_memory)} of {size(run.memory)}", ranks, ending])
    )


def describe_refusals(runs: Sequence[RunReport]) -> list[str]:
    refused = {each.what: each for run in runs for each in run.refused}
    skipped = [*dict.fromkeys(each for run in runs for each in run.skipped)]
    more = f", and {len(skipped) - 1} more" if skipped[1:] else ""
    vacant = ", ".join(each.what for each in refused.values() if each.is_vacant)
    return [
        *(f"refused:         {each}" for each in refused.values() if not each.is_vacant),
        *([f"no server at:    {vacant}"] if vacant else []),
        *(f"Hub unchanged:   skipped {first}{more}" for first in skipped[:1]),
    ]


def _listed(title: str, items: Sequence[str], *after: str) -> list[str]:
    more = [f"and {len(items) - _LISTED} more, which --json lists"] if items[_LISTED:] else []
    shown = [*items[:_LISTED], *more, *after] if items else []
    return [f"{'' if number else title:16} {item}" for number, item in enumerate(shown)]


def lines(report: BuildReport) -> list[str]:
    rows, notes = [], folded(report.notes)
    kernels = [(name, [*group]) for name, group in groupby(report.kernels, key=lambda kernel: kernel.name)]
    if len(kernels) > _KERNELS_SHOWN:
        kernels, rest = kernels[: _KERNELS_SHOWN - 1], kernels[_KERNELS_SHOWN - 1 :]
        kernels.append((f"{len(rest)} more, which --json lists", [k for _, each in rest for k in each]))
    for name, configs in kernels:
        totals = [
            sum(k.slices[target].size for k in configs if target in k.slices) for target in report.targets
        ]
        shown = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}...{name[-6:]}"
        rows.append([shown, len(configs), *(size(total) if total else "-" for total in totals)])
    producers = Counter(each.producer for kernel in report.kernels for each in kernel.slices.values())
    generators = ", ".join(f"{producer} ({count} slices)" for producer, count in producers.most_common())
    written = (
        report.output and f"{report.output} ({size(os.path.getsize(os.path.expanduser(report.output)))})"
    )
    more = len(notes) - _NOTES_SHOWN
    return [
        *([*table(["kernel", "configs", *report.targets], rows), ""] if rows else []),
        f"profiles:        {', '.join(report.profiles)}",
        f"code generator:  {generators or report.codegen}",
        f"slices:          {report.built} built and {report.cached} found, in {report.seconds:.1f} s",
        *([f"graphs:          {report.graphs}"] if report.graphs else []),
        *([f"frames:          {report.frames}, for --skip-tracing"] if report.frames else []),
        *([f"modules:         {report.modules}"] if report.modules else []),
        *_listed("still traced:", report.traced),
        *_listed("not timed:", report.untimed, "`torchext run --tune` times these once for all nodes"),
        *(f"{run.profile + ':':16} {describe_run(run)}" for run in report.runs),
        *describe_refusals(report.runs),
        *([f"log:             {report.log}"] if report.log else []),
        f"cache:           {report.cache}",
        f"output:          {written or 'none; -o FILE writes a pack'}",
        *(f"note: {note}" for note in notes[:_NOTES_SHOWN]),
        *([f"note: --json lists {more} more"] if more > 0 else []),
    ]
