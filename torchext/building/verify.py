"""Starts a source from a pack as a node would, on a virtual GPU with empty caches, and counts the misses."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torchext import settings
from torchext.building import commands
from torchext.building.report import RunReport
from torchext.inductor.role import Role
from torchext.job.stats import Stats, stats
from torchext.patching import Patches
from torchext.progress import Progress
from torchext.runners.servers import variables_for
from torchext.store import Pack
from torchext.targets import Profile
from torchext.virtual import Worker, run_on_gpus
from torchext.virtual.cluster import Cluster, run_command
from torchext.virtual.command import Command
from torchext.workloads import ModelSource

_ENVIRONMENT = {
    settings.ARCHS: "",  # nothing is built for other GPUs
    settings.CODEGEN: "triton",  # a miss is built only to go on and find the next
    settings.PACKS: "",
    settings.STRICT: "0",
}


@dataclass(frozen=True)
class Start:
    """What one profile's start looked up."""

    profile: Profile
    stats: Stats
    notes: tuple[str, ...]  # what a virtual GPU cannot tell
    run: RunReport

    @property
    def ok(self) -> bool:
        return not self.stats.details

    def to_json(self) -> dict[str, Any]:
        where = {"profile": self.profile.name, "target": self.profile.target}
        return {
            **where,
            "ok": self.ok,
            **self.stats.to_json(),
            "notes": list(self.notes),
            "run": asdict(self.run),
        }


def start_from(
    pack: Pack, source: ModelSource | Command, profiles: Sequence[Profile], progress: Progress | None = None
) -> list[Start]:
    shown = progress or Progress()

    def show(profile: Profile, graphs: object) -> None:
        if isinstance(graphs, int):
            shown.update(f"graphs looked up for {profile.name}", graphs)

    for profile in profiles:
        show(profile, 0)
    if isinstance(source, Command):
        serve = partial(commands.look_up, os.path.abspath(pack.path))

        def variables(profile: Profile) -> dict[str, str]:
            return {**variables_for(source.words, profile), **_ENVIRONMENT, settings.CACHE_DIR: "\0/cache"}

        clusters, _ = run_command(source, profiles, serve, on_message=show, variables=variables, is_gate=True)
        return list(map(_start_of, clusters))
    start = partial(_start, os.fspath(pack.path), source)
    preload = ["torchext.inductor.backend", *source.preload]
    return run_on_gpus(
        profiles, start, label=source.label, on_message=show, env=_ENVIRONMENT, preload=preload
    )


def _start(pack: str, source: ModelSource) -> Start:
    """In a worker. Between Dynamo and the pack there is only the code that a node runs."""
    from torchext.inductor import other_backends
    from torchext.inductor.backend import Backend

    # Profiles of one target share kernels, so one's miss must not become the other's hit.
    os.environ[settings.CACHE_DIR] = tempfile.mkdtemp()
    with commands.serve_from(pack), Patches() as patches:
        source.run(other_backends.patch(patches, Backend(Role.VERIFY)))
    worker = Worker.current
    return Start(worker.profile, stats(), tuple(worker.notes), RunReport.alone(worker.profile, worker.peak))


def _start_of(cluster: Cluster) -> Start:
    run = RunReport.of(cluster)
    counts = Stats.of(event for each in cluster.runs.values() for event in each.events)
    return Start(cluster.profile, counts, (*cluster.notes, *filter(None, [run.omission])), run)
