"""torchext build: a model, an LLVM IR file, or the recipes in a cache or a pack."""

import argparse
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from torchext import settings
from torchext.cli.display import show_progress
from torchext.cli.result import Result, size, table
from torchext.cli.source_options import add_source_options, source_options
from torchext.compiler.foreign_ir import ForeignIr
from torchext.compiler.identity import local_builds
from torchext.compiler.rebuild import rebuild
from torchext.compiler.report import BuildReport
from torchext.compiler.session import BuildSession
from torchext.errors import UsageError
from torchext.inductor.fleet import fleet
from torchext.inductor.prebuild import check_profile_builds, submit_source
from torchext.inductor.sources import Source, SourceOptions, parse_source
from torchext.runtime.fat_kernel import FatKernel
from torchext.store import Cache, Pack, Store, check_output, open_tier
from torchext.targets import Profile, targets_of

_NOTES_SHOWN = 20
_LONGEST_NAME = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="file.py:factory, module:factory, hf:NAME, an .ll file, a cache or a pack",
    )
    add(
        "--arch", action="append", metavar="LIST", help="GPUs, targets or profile files, such as mi250,mi300x"
    )
    add(
        "-o",
        "--output",
        metavar="PACK",
        help="the pack to write or add to; for an .ll file, or a .hipfb file",
    )
    add("--codegen", metavar="NAME", help=f"{', '.join(settings.CODEGENS)} (default: auto)")
    add("-j", "--jobs", type=int, metavar="N", help="compile processes (default: one a core)")
    add("--ray", metavar="ADDRESS", help="compile on this Ray cluster")
    add("--shard", type=_shard, metavar="I/N", help="build part I of N, counted from 0, for `pack merge`")
    add_source_options(parser)
    add = parser.add_argument_group(".ll sources").add_argument
    add("--lds", type=int, metavar="BYTES", help="the dynamic LDS that a launch must give")
    add("--wave-size", type=int, metavar="N", help="the wave size that the IR was lowered for")


def run(args: argparse.Namespace) -> Result:
    profiles = fleet(args.arch)
    check_profile_builds(profiles)
    source = _source(args)
    as_bundle = bool(args.output) and args.output.lower().endswith(".hipfb")
    if as_bundle and not isinstance(source, ForeignIr):
        raise UsageError("a .hipfb file holds one kernel", hint="write a pack, such as model.pack")
    if args.output is not None and not as_bundle:
        check_output(args.output, local_builds())
    with (
        show_progress() as progress,
        BuildSession(
            _store(source, args.output), args.codegen, args.jobs, args.ray, args.shard, progress
        ) as session,
    ):
        report = _build(source, profiles, args.output, as_bundle, session)
    return Result(report.to_json(), _lines(report))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1")
    return int(match[1]), int(match[2])


def _source(args: argparse.Namespace) -> Source | ForeignIr | Pack | Cache:
    name, options = args.source, source_options(args)
    is_ir = name.lower().endswith((".ll", ".llir", ".bc"))
    if not is_ir and (args.lds, args.wave_size) != (None, None):
        raise UsageError("--lds and --wave-size are for .ll sources")
    path = Path(os.path.expanduser(name))
    is_store = "://" in name or (path.exists() and path.suffix != ".py")
    if not (is_ir or is_store):
        if ":" not in name and path.suffix != ".py":
            raise UsageError(f"there is no file or directory {name}", hint="torchext build --help")
        return parse_source(name, options)
    if options != SourceOptions.parse():
        raise UsageError(f"{path.name} is not a model, so the flags that say how to call one do not apply")
    if is_ir and (args.shard or args.ray):
        raise UsageError("--shard and --ray are not for one .ll file")
    return ForeignIr.read(path, wave_size=args.wave_size, lds=args.lds) if is_ir else open_tier(name)


def _store(source: object, output: str | None) -> Store:
    if isinstance(source, Cache) and output is None:
        return Store.open(cache_dir=source.path)  # the cache itself gets the new slices
    store = Store.open()
    return Store(store.cache, [source, *store.tiers[:-1]]) if isinstance(source, Pack | Cache) else store


def _build(
    source: Source | ForeignIr | Pack | Cache,
    profiles: Sequence[Profile],
    output: str | None,
    as_bundle: bool,
    session: BuildSession,
) -> BuildReport:
    if isinstance(source, Pack | Cache):
        return rebuild(source, profiles, output, session)
    if isinstance(source, ForeignIr):
        bundle = session.add_llvm_ir(source, targets_of(profiles))
        if output and as_bundle:
            FatKernel(bundle).save(output)
            return session.report(output, profiles)
    else:
        if output is not None:
            session.include_helper()
        submit_source(session, source, profiles)
    return session.finish(output, profiles)


def _lines(report: BuildReport) -> list[str]:
    rows = []
    for name, group in groupby(report.kernels, key=lambda kernel: kernel.name):
        configs = list(group)
        totals = [
            sum(k.slices[target].size for k in configs if target in k.slices) for target in report.targets
        ]
        shown = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}...{name[-6:]}"
        rows.append([shown, len(configs), *(size(total) if total else "-" for total in totals)])
    producers = Counter(each.producer for kernel in report.kernels for each in kernel.slices.values())
    generators = ", ".join(f"{producer} ({count} slices)" for producer, count in producers.most_common())
    written = (
        f"{report.output} ({size(report.output.expanduser().stat().st_size)})" if report.output else None
    )
    more = len(report.notes) - _NOTES_SHOWN
    return [
        *([*table(["kernel", "configs", *report.targets], rows), ""] if rows else []),
        f"profiles:        {', '.join(report.profiles)}",
        f"code generator:  {generators or report.codegen}",
        f"slices:          {report.built} built and {report.cached} found, in {report.seconds:.1f} s",
        *([f"graphs:          {report.graphs}"] if report.graphs else []),
        f"cache:           {report.cache}",
        f"output:          {written or 'none; -o FILE writes a pack'}",
        *(f"note: {note}" for note in report.notes[:_NOTES_SHOWN]),
        *([f"note: --json lists {more} more"] if more > 0 else []),
    ]
