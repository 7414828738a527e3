"""Starts a source from a pack as a node would, on a virtual GPU with empty caches, and counts the misses."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torchext import settings
from torchext.building import commands
from torchext.building.report import RunReport
from torchext.building.sources import command_for
from torchext.job.misses import NOT_COMPARED, Reason
from torchext.job.stats import Stats
from torchext.progress import Progress
from torchext.rehearsal.cluster import Cluster
from torchext.rehearsal.command import Command
from torchext.rehearsal.supervisor import run_command
from torchext.runners.inference import variables_for
from torchext.sandbox.access import Access
from torchext.store import Pack
from torchext.targets import Profile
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
    jobs: int | None = None,
) -> list[Start]:
    shown, command = progress or Progress(), command_for(source)

    def show(profile: Profile, graphs: object) -> None:
        if isinstance(graphs, int):
            shown.update(f"graphs looked up for {profile.name}", graphs)

    def start(profiles: Sequence[Profile], **more: str) -> list[Start]:
        clusters, _ = run_command(
            command,
            profiles,
            partial(commands.look_up, os.path.abspath(pack.path)),
            access=access or Access(),
            on_message=show,
            variables=lambda profile: {**variables_for(command.words, profile), **_ENVIRONMENT, **more},
            progress=shown,
            parallel=jobs,
            is_gate=True,
        )
        return list(map(_start_of, clusters))

    for profile in profiles:
        show(profile, 0)
    if not (seed := os.environ.get("PYTHONHASHSEED", "")).isdecimal():  # then each process draws its own
        return start(profiles)
    # The nodes may keep that seed, so what misses under another is tried again.
    starts = start(profiles, PYTHONHASHSEED=str((int(seed) + 1) % (1 << 32)))
    again = [
        each.profile
        for each in starts
        if {miss.reason for miss in each.stats.details} - {Reason.NOT_AS_FRESH}
    ]
    pinned = {each.profile: each for each in (start(again) if again else ())}
    return [pinned.get(each.profile, each) for each in starts]


def _start_of(cluster: Cluster) -> Start:
    run = RunReport.of(cluster)
    events = [event for each in cluster.runs.values() for event in each.events]
    notes = [*cluster.notes, *filter(None, [cluster.omission])]
    if names := sorted({event[1] for event in events if event[0] == NOT_COMPARED}):
        why = "a GPU or an earlier torchext made its entry, or a build did for other sizes"
        notes.append(f"whether {', '.join(names)} is as a fresh compile, since {why}")
    return Start(cluster.profile, Stats.of(events), tuple(notes), run)
