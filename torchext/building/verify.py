"""Starts a model from a pack as a node would, on a virtual GPU with empty caches, and counts the misses."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchext import settings
from torchext.building.compilers import count_compilers
from torchext.inductor.enabling import enable
from torchext.inductor.role import Role
from torchext.job.misses import LEFT_TO_INDUCTOR, Miss
from torchext.job.stats import Stats, stats
from torchext.patching import Patches
from torchext.progress import Progress
from torchext.serving import hook
from torchext.store import Pack
from torchext.targets import Profile
from torchext.virtual import Worker, run_on_gpus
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

    @property
    def ok(self) -> bool:
        return not self.stats.details

    def to_json(self) -> dict[str, Any]:
        where = {"profile": self.profile.name, "target": self.profile.target}
        return {**where, "ok": self.ok, **self.stats.to_json(), "notes": list(self.notes)}


def start_from(
    pack: Pack, source: ModelSource, profiles: Sequence[Profile], progress: Progress | None = None
) -> list[Start]:
    shown = progress or Progress()

    def show(profile: Profile, graphs: int | None) -> None:
        if graphs is not None:
            shown.update(f"graphs looked up for {profile.name}", graphs)

    for profile in profiles:
        show(profile, 0)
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
    count_compilers()
    with enable([pack], strict=False), Patches() as patches:
        if hook.active() is None:
            enable([pack], strict=True)  # raises the reason
        source.run(other_backends.patch(patches, Backend(Role.VERIFY), _count_stock_graph))
    return Start(Worker.current.profile, stats(), tuple(Worker.current.notes))


def _count_stock_graph(name: str) -> None:
    Miss("graph", name, LEFT_TO_INDUCTOR, "it is compiled with no look-up").count()
