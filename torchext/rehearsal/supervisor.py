"""Runs a command in a sandbox, on a virtual GPU of each profile."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from torchext.errors import UnsupportedError, UsageError
from torchext.gpu.state import Identified
from torchext.processes import Scratch, usable_cores
from torchext.processes.logs import Log, open_log
from torchext.progress import Progress
from torchext.rehearsal import endings, messages
from torchext.rehearsal.cluster import Cluster
from torchext.rehearsal.command import Call, Command
from torchext.rehearsal.run import Setting
from torchext.sandbox.access import Access, Refusal
from torchext.sandbox.sandbox import Sandbox
from torchext.targets import Profile


def run_command(
    command: Command,
    profiles: Sequence[Profile],
    serve: Callable[[], object],
    *,
    access: Access,
    on_message: Callable[[Profile, Any], object],
    variables: Callable[[Profile], Mapping[str, str]],
    progress: Progress,
    ours: Sequence[Path] = (),
    parallel: int | None = None,
    is_gate: bool = False,
) -> tuple[list[Cluster], Path | None]:
    """Each process calls `serve` once it has Triton, and may write to `ours`. Also returns the log's path.

    In the value of one of `variables`, a NUL stands for a directory of the run's own.
    A build has a cluster for a twin only if the command asks which GPU it is on. The gate always has one,
    since native code may ask unseen.
    """
    _refuse_nesting()
    clusters, is_call = list[Cluster](), isinstance(command, Call)

    def add(profile: Profile) -> None:
        if all(cluster.profile != profile for cluster in clusters):
            clusters.append(Cluster(profile, command, is_gate))
            stack.callback(clusters[-1].close)

    def hear(cluster: Cluster, message: object) -> None:
        if isinstance(message, Identified):
            for twin in (each for each in profiles if each.identity == cluster.profile.identity):
                add(twin)
        if isinstance(message, Refusal):  # so that a command that keeps trying does not seem to hang
            tries = sum(run.refused[message] for run in cluster.runs.values())
            progress.update(f"refused {message.what}", tries)
        elif isinstance(message, messages.Building):
            progress.update(message.label, int(message.is_done), 1)
        on_message(cluster.profile, message)

    def with_its_share_of_jobs(profile: Profile) -> dict[str, str]:
        """For the builders of modules."""
        share, asked = max(slots // len(profiles), 1), os.environ.get("MAX_JOBS", "")
        return {"MAX_JOBS": str(min(share, int(asked) if asked.isdecimal() else share)), **variables(profile)}

    slots = parallel or usable_cores()
    with ExitStack() as stack:
        sandbox = Sandbox(stack.enter_context(closing(Scratch())), access, ours, tells_of_compilers=is_gate)
        file = open_log(Path(access.log) if access.log else None) if access.log or not is_call else None
        log = Path(stack.enter_context(file).name) if file else None
        setting = Setting(sandbox, pickle.dumps(serve), with_its_share_of_jobs, Log(file) if file else None)
        for profile in profiles:
            if is_gate or all(cluster.profile.identity != profile.identity for cluster in clusters):
                add(profile)
        while _start_runs(clusters, setting, slots):
            wait(
                [source for each in clusters for run in each.having("running") for source in run.sources],
                0.05,
            )
            for cluster in [*clusters]:
                _attend(cluster, log, hear)
    for cluster in clusters:
        if not (is_call or any(run.compiled or run.events for run in cluster.runs.values())):
            raise endings.compiled_nothing(cluster.runs[0], cluster.notes, log)
    return clusters, log


def _refuse_nesting() -> None:
    if messages.ASSIGNMENT not in os.environ:
        return
    if (given := messages.assignment()).function:
        raise UsageError(
            f"the file of {given.label} starts a build when a worker imports it",
            hint='put that call under `if __name__ == "__main__":`',
        )
    raise UnsupportedError("the command starts a build of its own")


def _start_runs(clusters: Sequence[Cluster], setting: Setting, slots: int) -> bool:
    """False once there is nothing left to run."""
    for cluster in clusters:
        cluster.advance()
        for run in cluster.having("queued"):
            if run.is_urgent or sum(len(each.having("running")) for each in clusters) < slots:
                run.start(setting, cluster.steps)
    return any(cluster.having("running") for cluster in clusters)


def _attend(cluster: Cluster, log: Path | None, hear: Callable[[Cluster, object], object]) -> None:
    cluster.stop_if_idle()
    for run in cluster.having("running"):
        if run.served or (run.ending and not run.working):
            run.stop()
        for process, message in run.messages():
            cluster.hear(run, process, message)
            hear(cluster, message)
        if run.status is not None:
            run.close()
            if fault := endings.fault_of(run, cluster.notes, log):
                raise fault
    cluster.deliver()
