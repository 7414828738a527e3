"""Graphs wait as files in the job's journal, and a background process builds all that are waiting.

A model with many graphs thus starts few workers, and ranks that spool the same graph build it once.
"""

import hashlib
import json
import os
import pickle
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchext.bundle import Bundle
from torchext.compiler.build import answered
from torchext.compiler.identity import local_builds
from torchext.compiler.session import BuildSession
from torchext.compiler.workers import usable_cores
from torchext.errors import BuildError, Explained, TorchextError
from torchext.inductor.prebuild import submit_job
from torchext.processes import python_command
from torchext.runtime import background, journal
from torchext.runtime.stats import warn_once
from torchext.store import Store
from torchext.store.entry import KERNELS
from torchext.targets import Profile

_FORECASTS = "forecasts"  # for a graph that was built: the targets of each of its kernels
_LABEL = "the build for the fleet"


@dataclass(frozen=True)
class _Waiting:
    name: str
    key: str
    profiles: tuple[Profile, ...]
    snapshot: bytes = b""
    failure: str = ""  # why there is no snapshot


class Forecast:
    """One graph's build for `profiles`. Nothing that goes wrong with it reaches the running model."""

    def __init__(
        self,
        gm: Any,
        example_inputs: Sequence[Any],
        mode: str | None,
        options: Mapping[str, Any],
        profiles: Sequence[Profile],
    ) -> None:
        self._graph = (gm, example_inputs, mode, options)
        self._profiles = tuple(profiles)
        self._waiting: _Waiting | None = None

    def capture(self) -> None:
        """Call this before Inductor, which may change the graph."""
        if not self._profiles:
            return
        from torchext.inductor.forecast import snapshot
        from torchext.inductor.graphs.survey import graph_name

        name, data, failure = graph_name(), b"", ""
        try:
            digest, data = snapshot.take(*self._graph)
        except Exception as error:
            digest = failure = (
                str(error) if isinstance(error, Explained) else f"{type(error).__name__}: {error}"
            )
        identity = [digest, [profile.identity for profile in self._profiles], local_builds().to_json()]
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self._waiting = _Waiting(name, key, self._profiles, data, failure)

    def submit(self) -> None:
        """Call this once Inductor has succeeded: Dynamo may yet discard a graph."""
        if self._waiting is None:
            return
        background.wait_at_exit()
        try:
            if (current := journal.current()) is None:
                raise OSError("there is no temporary directory")
            spool = current.directory / f"graphs-{socket.gethostname()}"
            spool.mkdir(mode=0o700, exist_ok=True)
            draft = spool / f"{os.getpid()}.draft"
            draft.write_bytes(pickle.dumps(self._waiting))
            draft.rename(spool / f"{self._waiting.key}.graph")
        except OSError as error:
            warn_once(f"{_LABEL} cannot be queued, and is not done: {error}")
            journal.write("lost", f"{self._waiting.name} could not be queued: {error}")
        else:
            background.submit(_LABEL, python_command(f"{__name__}:main", str(spool)))


def main() -> str | None:
    """Build what is waiting. The result is the process's complaint, if it has one."""
    files = {path: pickle.loads(path.read_bytes()) for path in sorted(Path(sys.argv[1]).glob("*.graph"))}
    try:
        return "\n".join(_build_all(list(files.values()))) or None
    finally:
        for path in files:
            path.unlink(missing_ok=True)


def _build_all(waiting: list[_Waiting]) -> list[str]:
    failures = [
        f"{graph.name} cannot be sent to a worker: {graph.failure}" for graph in waiting if graph.failure
    ]
    store = Store.open(packs=())
    batches: dict[tuple[Profile, ...], list[_Waiting]] = {}
    for graph in waiting:
        if not graph.failure and not _is_built(graph, store):
            batches.setdefault(graph.profiles, []).append(graph)
    pending = list(batches.values())
    while pending:
        batch = pending.pop()
        try:
            _build(batch, store)
        except TorchextError as error:
            if len(batch) > 1 and isinstance(error, BuildError):  # one bad graph must not cost the others
                pending += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            else:
                failures.append(str(error))
    return failures


def _build(batch: list[_Waiting], store: Store) -> None:
    profiles, label = batch[0].profiles, ", ".join(dict.fromkeys(graph.name for graph in batch))
    function = "torchext.inductor.forecast.snapshot:compile_all"
    # The model needs the node's cores and memory more.
    with BuildSession(store, jobs=min(4, usable_cores())) as session:
        submit_job(session, profiles, function, [graph.snapshot for graph in batch], label=label)
        report = session.finish(None, profiles)
    kernels = {kernel.key: [*kernel.slices, *kernel.rejections] for kernel in report.kernels}
    for graph in batch:
        store.cache.put(_FORECASTS, graph.key, json.dumps(kernels).encode())


def _is_built(graph: _Waiting, store: Store) -> bool:
    """Whether an earlier run built this graph, and the cache still has all that it built."""
    with suppress(TorchextError, ValueError):
        return all(
            set(targets) <= set(answered(Bundle.from_bytes(store.get(KERNELS, key) or b"")))
            for key, targets in json.loads(store.get(_FORECASTS, graph.key) or b"").items()
        )
    return False
