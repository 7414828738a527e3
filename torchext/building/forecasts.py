"""A running model's graphs, traced again on a virtual GPU of each other profile, in the background."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torchext import settings
from torchext.building.commands import call_with_the_backend
from torchext.building.session import BuildSession
from torchext.building.tracing import trace
from torchext.bundle import Bundle
from torchext.errors import Explained, TorchextError
from torchext.job import queue
from torchext.lookup.role import Role
from torchext.processes import usable_cores
from torchext.rehearsal.command import Call
from torchext.sandbox.access import Access
from torchext.store import Cache, Store
from torchext.store.entry import FORECASTS, KERNELS
from torchext.targets import Profile
from torchext.targets.installed import local_software


class _Graph(NamedTuple):
    name: str
    key: str
    snapshot: bytes


def forecast(
    gm: Any, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any], profiles: Sequence[Profile]
) -> Callable[[], None]:
    """The backend's `Forecast`. Nothing that goes wrong with it reaches the running model."""
    from torchext.graphs import inspection, snapshot

    name, cache = inspection.graph_name(), Cache(settings.cache_dir())
    try:
        digest, data = snapshot.take(gm, inputs, mode, options)
    except Exception as error:
        why = str(error) if isinstance(error, Explained) else f"{type(error).__name__}: {error}"
        return partial(queue.give_up, f"{name} cannot be sent to a worker: {why}")
    identity = [digest, [profile.identity for profile in profiles], local_software().to_json()]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    build = partial(_build, tuple(profiles), cache, settings.text(settings.CODEGEN))
    return partial(queue.submit, f"the build of {name}", key, build, _Graph(name, key, data))


def _build(profiles: Sequence[Profile], cache: Cache, codegen: str | None, graphs: list[_Graph]) -> None:
    if not (graphs := [graph for graph in graphs if not _is_built(graph.key, cache)]):
        return
    label = ", ".join(dict.fromkeys(graph.name for graph in graphs))
    call = Call.of(partial(call_with_the_backend, partial(_compile, graphs)), label)
    # The model needs the node's cores and memory more.
    with BuildSession(Store(cache), codegen, jobs=min(4, usable_cores())) as session:
        trace(session, profiles, call, Access(), Role.FORECAST)
        report = session.finish(None, profiles)
    kernels = {kernel.key: [*kernel.slices, *kernel.rejections] for kernel in report.kernels}
    for graph in graphs:  # its entry has the targets of each of its kernels
        cache.put(FORECASTS, graph.key, json.dumps(kernels).encode())


def _compile(graphs: list[_Graph], backend: Callable[..., Any]) -> None:
    from torchext.graphs import snapshot

    for graph in graphs:
        snapshot.replay(graph.snapshot, backend)


def _is_built(key: str, cache: Cache) -> bool:
    """Whether an earlier run built this graph, and the cache still has all that it built."""
    with suppress(TorchextError, ValueError):
        return all(
            set(targets) <= set(Bundle.from_bytes(cache.get(KERNELS, kernel) or b"").answered)
            for kernel, targets in json.loads(cache.get(FORECASTS, key) or b"").items()
        )
    return False
