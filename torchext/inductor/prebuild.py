"""A model becomes a pack: one virtual GPU for each profile traces it, and a session builds its kernels."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torchext.compiler.build import look_up
from torchext.compiler.identity import local_builds
from torchext.compiler.recipe import Recipe
from torchext.compiler.report import BuildReport
from torchext.compiler.session import BuildSession
from torchext.errors import BuildError
from torchext.inductor.fleet import fleet
from torchext.inductor.sources import Source, SourceOptions, parse_source
from torchext.inductor.virtual import run_job
from torchext.inductor.virtual.messages import BuildJob, Candidates
from torchext.store import Store, check_output
from torchext.targets import Archs, Profile

_RECORD_THERE = "a run on one node records the rest"


def prebuild(
    source: str | Callable[[], Any],
    archs: Archs | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    codegen: str | None = None,
    jobs: int | None = None,
    **options: Any,
) -> BuildReport:
    """Build the graphs and kernels of `source` for `archs`, into the cache and the pack `output`.

    `source` is "file.py:factory", "module:factory", "hf:NAME" or the factory itself, which returns
    `(model, example_inputs)`. `options` say how the nodes call the model: see `SourceOptions`.
    """
    parsed = parse_source(source, SourceOptions.parse(**options))
    profiles = fleet(archs)
    if output is not None:
        check_output(output, local_builds())
    with BuildSession(Store.open(), codegen, jobs) as session:
        if output is not None:
            session.include_helper()
        submit_source(session, parsed, profiles)
        return session.finish(output, profiles)


def submit_source(session: BuildSession, source: Source, profiles: Sequence[Profile]) -> None:
    function = "torchext.inductor.sources.workload:run_source"
    submit_job(session, profiles, function, source, label=source.label, preload=source.preload)


def submit_job(
    session: BuildSession,
    profiles: Sequence[Profile],
    function: str,
    payload: Any,
    *,
    label: str,
    preload: Sequence[str] = (),
) -> None:
    """Call `function(payload, backend)` on each virtual GPU, and build what passes through that backend."""
    check_profile_builds(profiles)
    kernels: list[tuple[Profile, Candidates]] = []
    counts = dict.fromkeys(profiles, 0)

    def submit(profile: Profile, candidates: Candidates) -> None:
        kernels.append((profile, candidates))
        for recipe in candidates.recipes:
            session.submit(recipe, [profile.target], built=candidates.built)
        counts[profile] += 1
        session.progress.update(f"kernels traced for {profile.name}", counts[profile])

    for profile in profiles:
        session.progress.update(f"kernels traced for {profile.name}", 0)
    results = run_job(
        profiles,
        "torchext.inductor.virtual.build_job:run",
        BuildJob(function, payload, session.store, session.codegen),
        label=label,
        on_message=submit,
        parallel=session.jobs,
        preload=["torchext.inductor.virtual.build_job", *preload],
    )
    for profile, traced in zip(profiles, results, strict=True):
        session.progress.update(f"kernels traced for {profile.name}", counts[profile], counts[profile])
        for kind, key in traced.graphs:
            session.include(kind, key)
        for note in traced.notes:
            session.note(f"{note} ({_RECORD_THERE})")
    _check_fit(session, kernels)


def check_profile_builds(profiles: Sequence[Profile]) -> None:
    for profile in profiles:
        if differences := profile.builds.differences(local_builds()):
            raise BuildError(
                f"a pack built here would not serve {profile.name}",
                evidence=[
                    f"{what}: the node has {theirs}, and this machine {ours}"
                    for what, theirs, ours in differences
                ],
                hint="build inside the nodes' container image",
            )


def _check_fit(session: BuildSession, kernels: list[tuple[Profile, Candidates]]) -> None:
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
