"""A virtual GPU of each profile runs a workload, and a session builds the kernels that it asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torchext.building import commands
from torchext.building.report import RunReport
from torchext.building.session import BuildSession
from torchext.compiler.codegen import Codegen
from torchext.compiler.ensuring import look_up
from torchext.compiler.recipe import KernelConfigs, Recipe
from torchext.errors import BuildError
from torchext.inductor.role import Role
from torchext.patching import Patches
from torchext.runners.servers import variables_for
from torchext.store import Store
from torchext.targets import Profile
from torchext.virtual import Worker, messages, run_on_gpus
from torchext.virtual.cluster import run_command
from torchext.virtual.command import Command

Workload = Callable[[Any], object]  # sends its graphs through the Dynamo backend that it is given


def trace(
    session: BuildSession,
    profiles: Sequence[Profile],
    workload: Workload,
    label: str,
    preload: Sequence[str] = (),
    role: Role = Role.BUILD,
    any_size: bool = False,
) -> None:
    collector = _Collector(session, profiles)
    results = run_on_gpus(
        profiles,
        partial(_record, workload, role, session.store, session.codegen, any_size),
        label=label,
        on_message=collector.hear,
        parallel=session.jobs,
        preload=["torchext.inductor.backend", "torchext.virtual.recording", *preload],
    )
    collector.finish(results)


def trace_command(session: BuildSession, profiles: Sequence[Profile], command: Command) -> None:
    collector, cache = _Collector(session, profiles), session.store.cache
    clusters, session.log = run_command(
        command,
        profiles,
        partial(commands.record, session.store, session.codegen, command.any_size),
        on_message=collector.hear,
        variables=partial(variables_for, command.words),
        ours=cache.writable_paths(),
        parallel=session.jobs,
    )
    collector.finish([_Traced([*c.entries], [*c.notes], [*c.refusals], RunReport.of(c)) for c in clusters])


class _Traced(NamedTuple):
    entries: list[tuple[str, str]]  # in the cache
    notes: list[str]
    refusals: list[str]  # why a graph has no entry
    run: RunReport


class _Collector:
    def __init__(self, session: BuildSession, profiles: Sequence[Profile]) -> None:
        self._session = session
        self._kernels: dict[Profile, dict[object, KernelConfigs]] = {profile: {} for profile in profiles}
        for profile in profiles:
            self.hear(profile, None)

    def hear(self, profile: Profile, message: object) -> None:
        kernels = self._kernels[profile]
        match message:
            case messages.Traced(text):
                self._session.traced.add(text)
            case messages.Untimed(what):
                self._session.untimed.add(what)
            case messages.Decision(kind, key):
                self._session.include(kind, key)
        if isinstance(message, KernelConfigs):
            kernels[(message.required, *(recipe.key for recipe in message.recipes))] = (
                message  # once for all ranks
            )
            for recipe in message.recipes:
                self._session.submit(recipe, [profile.target], built=message.built)
        if message is None or isinstance(message, KernelConfigs):
            self._session.progress.update(f"kernels traced for {profile.name}", len(kernels))

    def finish(self, results: Sequence[_Traced]) -> None:
        session = self._session
        for (profile, kernels), (entries, notes, refusals, run) in zip(
            self._kernels.items(), results, strict=True
        ):
            session.progress.update(f"kernels traced for {profile.name}", len(kernels), len(kernels))
            for kind, key in entries:
                session.include(kind, key)
            recipes = [recipe.key for kernel in kernels.values() for recipe in kernel.recipes]
            graphs = [key for kind, key in entries if kind.startswith("graphs/")]
            session.credit(profile, recipes, graphs, unstored=len(refusals), peak_memory=run.peak_memory)
            session.runs.append(run)
            for note in (*(f"{note} (a run on one node records the rest)" for note in notes), *refusals):
                session.note(note)
        _check_fit(
            session, [(p, kernel) for p, kernels in self._kernels.items() for kernel in kernels.values()]
        )


def _record(workload: Workload, role: Role, store: Store, codegen: Codegen, any_size: bool) -> _Traced:
    """In a worker."""
    from torchext.inductor import other_backends
    from torchext.inductor.backend import Backend
    from torchext.inductor.log import GraphLog
    from torchext.virtual import compiles, recording

    worker = Worker.current
    log = GraphLog(lambda: worker.timings, any_size=any_size, traced=compiles.tell_of_frame)
    with Patches() as patches:
        recording.record(patches, store, codegen)
        workload(other_backends.patch(patches, Backend(role, log=log)))
    return _Traced(log.entries, worker.notes, log.refusals, RunReport.alone(worker.profile, worker.peak))


def _check_fit(session: BuildSession, kernels: list[tuple[Profile, KernelConfigs]]) -> None:
    """A node drops each config that does not fit its GPU, and then falls back on one without pipelining."""
    session.wait()
    unfit = [(profile, k) for profile, k in kernels if all(_misfit(session, r, profile) for r in k.recipes)]
    for profile, kernel in unfit:
        for recipe in kernel.fallback:
            session.submit(recipe, [profile.target])
    session.wait()
    for profile, kernel in unfit:
        reasons = [_misfit(session, recipe, profile) for recipe in (*kernel.recipes, *kernel.fallback)]
        if kernel.required and all(reasons):
            raise BuildError(
                f"no config of {kernel.recipes[0].name} fits {profile.name} ({profile.target})",
                evidence=dict.fromkeys(map(str, reasons)),
                hint="give the kernel a config with smaller blocks, or leave this GPU out",
            )


def _misfit(session: BuildSession, recipe: Recipe, profile: Profile) -> str | None:
    bundle = look_up(recipe.key, [profile.target], session.store, session.codegen)
    if rejection := recipe.rejections.get(profile.target):
        return f"one does not compile: {rejection['message']}"
    if bundle is None or (built := bundle.select(profile.target)) is None:
        return None  # another shard builds it
    if built.launch.lds > profile.lds:
        return f"one needs {built.launch.lds} bytes of LDS, and the GPU has {profile.lds}"
    if built.launch.threads > profile.threads_per_block:
        return f"one needs {built.launch.threads} threads, and the GPU allows {profile.threads_per_block}"
    return None
