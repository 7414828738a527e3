"""A virtual GPU of each profile runs a workload, and a session builds the kernels that it asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchext.building.session import BuildSession
from torchext.compiler.codegen import Codegen
from torchext.compiler.ensuring import look_up
from torchext.compiler.recipe import KernelConfigs, Recipe
from torchext.errors import BuildError
from torchext.inductor.role import Role
from torchext.patching import Patches
from torchext.store import Store
from torchext.targets import Profile
from torchext.virtual import Worker, run_on_gpus

Workload = Callable[[Any], object]  # sends its graphs through the Dynamo backend that it is given


def trace(
    session: BuildSession,
    profiles: Sequence[Profile],
    workload: Workload,
    label: str,
    preload: Sequence[str] = (),
    role: Role = Role.BUILD,
) -> None:
    kernels: dict[Profile, list[KernelConfigs]] = {profile: [] for profile in profiles}

    def submit(profile: Profile, message: object) -> None:
        if isinstance(message, KernelConfigs):
            kernels[profile].append(message)
            for recipe in message.recipes:
                session.submit(recipe, [profile.target], built=message.built)
        session.progress.update(f"kernels traced for {profile.name}", len(kernels[profile]))

    for profile in profiles:
        submit(profile, None)
    results = run_on_gpus(
        profiles,
        partial(_record, workload, role, session.store, session.codegen),
        label=label,
        on_message=submit,
        parallel=session.jobs,
        preload=["torchext.inductor.backend", "torchext.virtual.recording", *preload],
    )
    for (profile, traced), (entries, notes, refusals) in zip(kernels.items(), results, strict=True):
        session.progress.update(f"kernels traced for {profile.name}", len(traced), len(traced))
        for kind, key in entries:
            session.include(kind, key)
        recipes = [recipe.key for kernel in traced for recipe in kernel.recipes]
        session.credit(profile, recipes, [key for _, key in entries], len(refusals))
        for note in (*(f"{note} (a run on one node records the rest)" for note in notes), *refusals):
            session.note(note)
    _check_fit(session, [(profile, kernel) for profile in profiles for kernel in kernels[profile]])


def _record(
    workload: Workload, role: Role, store: Store, codegen: Codegen
) -> tuple[list[Any], list[str], list[str]]:
    """In a worker. Returns its graphs' entries in the cache, its notes, and why any graph has none."""
    from torchext.inductor import other_backends
    from torchext.inductor.backend import Backend
    from torchext.inductor.stored_graph import GraphLog
    from torchext.virtual.recording import recording

    log = GraphLog(lambda: Worker.current.timings)

    def on_stock(name: str) -> None:
        log.refusals.append(f'the graph of {name} is not stored: compile it with backend="multiarch"')

    with recording(store, codegen), Patches() as patches:
        workload(other_backends.patch(patches, Backend(role, log=log), on_stock))
    return log.entries, Worker.current.notes, log.refusals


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
