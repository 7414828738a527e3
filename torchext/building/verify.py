"""Starts a source from a pack as a node would, on a virtual GPU with empty caches, and counts the misses."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torchext import settings
from torchext.building import commands
from torchext.building.report import RunReport
from torchext.job.stats import Stats
from torchext.progress import Progress
from torchext.runners.servers import variables_for
from torchext.sandbox.access import Access
from torchext.store import Pack
from torchext.targets import Profile
from torchext.virtual.cluster import Cluster
from torchext.virtual.command import Command
from torchext.virtual.launcher import run_command
from torchext.workloads import ModelSource

_ENVIRONMENT = {
    settings.ARCHS: "",  # nothing is built for other GPUs
    settings.CACHE_DIR: "\0/cache",  # one run's miss must not become another's hit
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
    pack: Pack,
    source: ModelSource | Command,
    profiles: Sequence[Profile],
    progress: Progress | None = None,
    access: Access | None = None,
) -> list[Start]:
    shown, command = progress or Progress(), commands.command_for(source)

    def show(profile: Profile, graphs: object) -> None:
        if isinstance(graphs, int):
            shown.update(f"graphs looked up for {profile.name}", graphs)

    def variables(profile: Profile) -> dict[str, str]:
        return {**variables_for(command.words, profile), **_ENVIRONMENT}

    for profile in profiles:
        show(profile, 0)
    serve = partial(commands.look_up, os.path.abspath(pack.path))
    clusters, _ = run_command(
        command,
        profiles,
        serve,
        access=access or Access(),
        on_message=show,
        variables=variables,
        progress=shown,
        is_gate=True,
    )
    return list(map(_start_of, clusters))


def _start_of(cluster: Cluster) -> Start:
    run = RunReport.of(cluster)
    counts = Stats.of(event for each in cluster.runs.values() for event in each.events)
    return Start(cluster.profile, counts, (*cluster.notes, *filter(None, [run.omission])), run)
