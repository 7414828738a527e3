"""A virtual GPU of each profile runs a command, and a session builds the kernels that it asks for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchext.building import commands
from torchext.building.report import RunReport
from torchext.building.session import BuildSession
from torchext.compiler.ensuring import look_up
from torchext.compiler.recipe import KernelConfigs, Recipe
from torchext.errors import BuildError
from torchext.gpu.properties import DeviceProperties
from torchext.gpu.state import Timed
from torchext.lookup.role import Role, UntilTuned
from torchext.rehearsal import messages
from torchext.rehearsal.cluster import Cluster
from torchext.rehearsal.command import Command
from torchext.rehearsal.supervisor import run_command
from torchext.runners.inference import variables_for
from torchext.sandbox.access import Access
from torchext.store.entry import GRAPHS, form_of
from torchext.targets import Profile


def trace(
    session: BuildSession,
    profiles: Sequence[Profile],
    command: Command,
    access: Access,
    role: Role = Role.BUILD,
) -> None:
    collector = _Collector(session, profiles)
    clusters, log = run_command(
        command,
        profiles,
        partial(commands.record, session.store, session.codegen, command.any_size, role),
        access=access,
        on_message=collector.hear,
        variables=partial(variables_for, command.words),
        progress=session.progress,
        ours=session.store.cache.writable_paths(),
        parallel=session.jobs,
    )
    session.log = log or session.log
    collector.finish(clusters)


class _Collector:
    def __init__(self, session: BuildSession, profiles: Sequence[Profile]) -> None:
        self._session = session
        self._kernels: dict[Profile, dict[object, KernelConfigs]] = {profile: {} for profile in profiles}
        for profile in profiles:
            self._show(profile)

    def _show(self, profile: Profile, total: int | None = None) -> None:
        self._session.progress.update(
            f"kernels traced for {profile.name}", len(self._kernels[profile]), total
        )

    def hear(self, profile: Profile, message: object) -> None:
        match message:
            case messages.Traced(text):
                self._session.traced.add(text)
            case messages.Untimed(what):
                self._session.untimed.add(what)
            case messages.Decision(kind, key):
                self._session.include(kind, key)
            case KernelConfigs():
                once_for_all_ranks = message.required, *(recipe.key for recipe in message.recipes)
                self._kernels[profile][once_for_all_ranks] = message
                for recipe in message.recipes:
                    self._session.submit(recipe, [profile.target], built=message.built)
                self._show(profile)
            case Timed():
                self._show(profile)

    def finish(self, clusters: Sequence[Cluster]) -> None:
        session = self._session
        for profile in self._kernels:
            alike = [each for each in clusters if each.profile.identity == profile.identity]
            cluster = next((each for each in alike if each.profile == profile), alike[0])
            kernels, entries, refusals = self._kernels[cluster.profile], cluster.entries, cluster.refusals
            memory = DeviceProperties.of(profile).total_memory
            run = replace(RunReport.of(cluster), profile=profile.name, memory=memory)
            self._kernels[profile] = kernels
            self._show(profile, len(kernels))
            for kind, key in entries:
                session.include(kind, key)
            recipes = [recipe.key for kernel in kernels.values() for recipe in kernel.recipes]
            graphs = [key for kind, key in entries if form_of(kind) == GRAPHS]
            counts = {"unstored": len(refusals), "untuned": sum(isinstance(r, UntilTuned) for r in refusals)}
            session.credit(profile, recipes, graphs, **counts, peak_memory=run.peak_memory)
            session.runs.append(run)
            notes = [f"{note} (a run on one node records the rest)" for note in cluster.notes]
            for note in filter(None, [*notes, *refusals, cluster.omission]):
                session.note(note)
        _check_fit(
            session, [(p, kernel) for p, kernels in self._kernels.items() for kernel in kernels.values()]
        )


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
