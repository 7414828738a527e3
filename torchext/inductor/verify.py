"""Starts a model from a pack as a node would, on a virtual GPU with empty caches, and counts the misses."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchext import settings
from torchext.inductor.sources import Source
from torchext.inductor.virtual import Worker, run_job
from torchext.progress import Progress
from torchext.runtime.stats import Stats, stats
from torchext.store import Pack
from torchext.targets import Profile

_ENVIRONMENT = {
    settings.ARCHS: "",  # nothing is built behind a miss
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
    pack: Pack, source: Source, profiles: Sequence[Profile], progress: Progress | None = None
) -> list[Start]:
    shown = progress or Progress()
    for profile in profiles:
        shown.update(f"graphs looked up for {profile.name}", 0)
    with tempfile.TemporaryDirectory(prefix="torchext-verify-", ignore_cleanup_errors=True) as caches:
        return run_job(
            profiles,
            f"{__name__}:start",
            (os.fspath(pack.path), source, caches),
            label=source.label,
            on_message=lambda profile, count: shown.update(f"graphs looked up for {profile.name}", count),
            env=_ENVIRONMENT,
            preload=["torchext.inductor.graphs", *source.preload],
        )


def start(payload: tuple[str, Source, str], worker: Worker) -> Start:
    """Runs in the worker. Between Dynamo and the pack there is only the code that a node runs."""
    from torchext.inductor.attach import attach
    from torchext.inductor.graphs import GraphCache, compile_graph
    from torchext.inductor.sources.workload import run_source
    from torchext.runtime import hook

    pack, source, caches = payload
    # Profiles of one target share kernels, so one's miss must not become the other's hit.
    os.environ[settings.CACHE_DIR] = tempfile.mkdtemp(dir=caches)
    graphs = 0

    def backend(gm: Any, example_inputs: Sequence[Any], **compile_arguments: Any) -> Any:
        nonlocal graphs
        compiled = compile_graph(gm, example_inputs, cache, **compile_arguments)
        graphs += 1
        worker.send(graphs)
        return compiled

    with hook.enable([pack], strict=False):
        server = hook.active()
        if server is None:
            hook.enable([pack], strict=True)  # raises the reason
        assert server is not None
        attach()
        cache = GraphCache(server.store, worker.profile, keep=lambda: False)
        run_source(source, backend)
    return Start(worker.profile, stats(), tuple(worker.notes))
