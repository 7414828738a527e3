"""A source becomes a pack."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchext.building.recipes import submit_recipes
from torchext.building.report import BuildReport
from torchext.building.session import BuildSession
from torchext.building.sources import Source, command_for, contribution_of
from torchext.building.tracing import trace
from torchext.compiler.foreign_ir import ForeignIr
from torchext.errors import BuildError
from torchext.files import is_taken
from torchext.inductor.fleet import fleet
from torchext.rehearsal.command import Command
from torchext.sandbox.access import Access, Hosts
from torchext.store import Cache, Pack, Store, check_output
from torchext.store.entry import TUNING, form_of
from torchext.targets import Archs, Profile
from torchext.targets.installed import local_software
from torchext.workloads import ModelSource, SourceOptions, parse_source

Output = str | os.PathLike[str] | None


def prebuild(
    source: str | Callable[[], Any] | Sequence[str],
    archs: Archs | None = None,
    output: Output = None,
    *,
    codegen: str | None = None,
    jobs: int | None = None,
    allow_host: Hosts | None = None,
    allow_writes: bool = False,
    log: Output = None,
    record_command: bool = False,
    **options: Any,
) -> BuildReport:
    """Build the graphs and kernels of `source` for `archs`, into the cache and the pack `output`.

    `source` is "file.py:factory", "module:factory", "hf:NAME" or the factory itself, which returns
    `(model, example_inputs)`. `options` say how the nodes call the model: see `SourceOptions`.
    Or it is a command, as a list of words, with the `options` of `Command`.
    It runs in a sandbox. It can read and write at each of `allow_host`, and changes nothing else.
    """
    parsed: Source
    if isinstance(source, list | tuple):
        parsed = Command.parse(source, **options)
    else:
        parsed = parse_source(source, SourceOptions.parse(**options))  # type: ignore[arg-type]
    access = Access.parse(allow_host, allow_writes, log)
    return build([(parsed, fleet(archs))], output, access, record_command, codegen=codegen, jobs=jobs)


def build(
    parts: Sequence[tuple[Source, Sequence[Profile]]],
    output: Output,
    access: Access,
    record_command: bool,
    **how: Any,
) -> BuildReport:
    """The stages of a build, of each source for its profiles. `how` is as for `BuildSession`.

    A pack or a cache comes alone. The output is written once, so it gains all of the sources or none.
    """
    first, profiles = parts[0][0], list(dict.fromkeys(profile for _, own in parts for profile in own))
    _check_software(profiles)
    if output is not None:
        check_output(output, local_software())
    with BuildSession(_open_store(first, output), **how) as session:
        for source, own in parts:  # the session compiles each kernel as it comes
            session.source = contribution_of(source, record_command)
            if isinstance(source, ModelSource | Command):
                if output is not None:
                    session.include_helper()
                trace(session, own, command_for(source), access)
            elif isinstance(source, ForeignIr):
                session.add_llvm_ir(source, own)
            else:
                submit_recipes(session, source, own)
        for shortage in (run.shortage for run in session.runs if not run.fits):
            warnings.warn(shortage, stacklevel=2)
            session.note(shortage)
        return session.finish(output, profiles, first if isinstance(first, Pack) else None)


def _check_software(profiles: Sequence[Profile]) -> None:
    for profile in profiles:
        if differences := profile.software.differences(local_software()):
            raise BuildError(
                f"a pack built here would not serve {profile.name}",
                evidence=[
                    f"{what}: the node has {theirs}, and this machine {ours}"
                    for what, theirs, ours in differences
                ],
                hint="build inside the nodes' container image",
            )


def _open_store(source: Source, output: Output) -> Store:
    if isinstance(source, Cache) and output is None:
        return Store.open(cache_dir=source.path)  # the cache itself gets the new slices
    store = Store.open()
    if isinstance(source, Pack | Cache):
        return Store(store.cache, [source, *store.tiers[:-1]])
    path = os.path.expanduser(output or "")
    earlier = Pack(path) if is_taken(path) else None
    if earlier and any(form_of(kind) == TUNING for kind in earlier.kinds()):
        return Store(store.cache, [earlier, *store.tiers[:-1]])
    return store
