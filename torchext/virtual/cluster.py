"""Runs a user's command for each profile, once for each rank that it takes to meet every kind."""

import collections
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from torchext.compiler.recipe import KernelConfigs
from torchext.errors import BuildError, UnsupportedError
from torchext.isolation import layers, uploads
from torchext.processes import Scratch, usable_cores
from torchext.processes.logs import Log, open_log
from torchext.processes.supervision import describe_exit
from torchext.targets import Profile
from torchext.targets.installed import local_software
from torchext.virtual import messages, ranks
from torchext.virtual.command import Command
from torchext.virtual.run import Run, Setting

ENDED = "the command ended"
_IDLES_BEFORE_THE_FIRST_COMPILE = 15
_MOST_RUNS = 256  # of one profile, unless they are asked for


class Cluster:
    """One profile's ranks, and what they have told."""

    def __init__(self, profile: Profile, command: Command, is_gate: bool) -> None:
        self.profile, self._command, self._is_gate = profile, command, is_gate
        self.world = command.world
        self.runs: dict[int, Run] = {}
        self.entries: dict[tuple[str, str], None] = {}
        self.notes: dict[str, None] = {}
        self.refusals: dict[str, None] = {}
        self.peak = 0
        self.steps = command.steps
        self.groups: set[tuple[int, ...]] = set()
        self._last_compile = 0  # the step that it followed
        self._posts: dict[Any, list[Any]] = collections.defaultdict(list)
        self._taken = collections.Counter[messages.Fetch]()
        self._waiting: list[tuple[Run, Connection, messages.Fetch]] = []
        self._plan = self._choose()

    def having(self, state: str) -> list[Run]:
        return [run for run in self.runs.values() if run.state == state]

    def close(self) -> None:
        for run in self.having("running"):
            run.close()

    def advance(self) -> None:
        while len(self.having("over")) == len(self.runs) and (chosen := next(self._plan, None)) is not None:
            for rank in sorted(chosen):
                self._want(rank)

    def _choose(self) -> Iterator[Iterable[int]]:
        yield [0]
        yield self._command.chosen_ranks(self.world.size if self.world else 1)
        if self.world:
            compiled = {rank: run.compiled for rank, run in self.runs.items()}
            for chosen in ranks.explore(ranks.dimensions(self.world, self.groups), compiled):
                yield chosen
                compiled |= {rank: self.runs[rank].compiled for rank in chosen}
            if self._is_gate:  # and one that the build is unlikely to have traced
                yield [self.world.size // 2]

    def _want(self, rank: int) -> Run:
        if rank not in self.runs and len(self.runs) >= _MOST_RUNS and not self._command.ranks:
            raise BuildError(
                f"{_MOST_RUNS} ranks of {self._command.label} have been traced, and more may differ",
                hint="keep the rank out of compiled code, or pass --ranks all",
            )
        return self.runs.setdefault(rank, Run(self.profile, rank))

    def hear(self, run: Run, process: Connection, message: Any) -> None:
        match message:
            case messages.Started(software) if differences := software.differences(local_software()):
                raise UnsupportedError(
                    "the command has other software than torchext",
                    evidence=[f"{what}: {theirs} there, {ours} here" for what, theirs, ours in differences],
                    hint="run the torchext that is installed beside the command's Python",
                )
            case messages.World():
                self.world = max(filter(None, (self.world, message)), key=lambda world: world.size)
            case messages.Group(members):
                self.groups.add(members)
                run.working.add(process)
            case messages.Compiling(is_on):
                run.compiling[process] += 1 if is_on else -1
                self._compiled(run, process, [])
            case messages.Graphs(entries, refusals):
                self.entries |= dict.fromkeys(entries)
                self.refusals |= dict.fromkeys(refusals)
                self._compiled(
                    run, process, [*(each for each in entries if each[0].startswith("graphs/")), *refusals]
                )
            case KernelConfigs():
                self._compiled(run, process, [recipe.key for recipe in message.recipes])
            case messages.Kernel(key):
                self._compiled(run, process, [key])
            case messages.Note(text):
                self.notes[text] = None
            case messages.Peak(size):
                self.peak = max(self.peak, size)
            case messages.Step(number):
                run.steps = max(run.steps, number)
            case messages.Stop(why):
                run.working.discard(process)
                run.ending = why
            case messages.Serving():
                run.is_server, run.active = True, time.monotonic()
            case messages.Served() if run.is_server:  # a program may have an HTTP server for something else
                run.served = message
            case messages.Post(sender, channel, value):
                self._posts[sender, channel].append(value)
            case messages.Fetch(receiver, sender, channel):
                if receiver == 0 and isinstance(channel, messages.Barrier):
                    self._posts[0, channel].append(layers.contents(run.layer))
                self._waiting.append((run, process, message))
                if self.world:
                    self._want(sender).is_urgent = True
            case messages.Peer(rank) if self.world:
                self._want(rank)

    def _compiled(self, run: Run, process: Connection, keys: Iterable[object]) -> None:
        run.compiled.update(keys)
        run.working.add(process)
        run.active, self._last_compile = time.monotonic(), max(self._last_compile, run.steps)

    def deliver(self) -> None:
        for waiter in list(self._waiting):
            run, process, fetch = waiter
            posts, sender = self._posts[fetch.sender, fetch.channel], self.runs.get(fetch.sender)
            if self._taken[fetch] < len(posts) or (sender and sender.state == "over" and not sender.ending):
                value = posts[self._taken[fetch]] if self._taken[fetch] < len(posts) else None
                self._taken[fetch] += 1
                if isinstance(fetch.channel, messages.Barrier):
                    layers.adopt(run.layer, value or [])
                with suppress(OSError):
                    process.send(value)
            elif sender and sender.state == "over":
                run.ending = sender.ending
                run.working.discard(process)
            else:
                continue
            self._waiting.remove(waiter)

    def stop_if_idle(self) -> None:
        """All together, since one rank may be waiting for another."""
        running, idle = self.having("running"), self._command.idle

        def patience(run: Run) -> float:
            return idle if run.compiled and not run.is_server else idle * _IDLES_BEFORE_THE_FIRST_COMPILE

        if all(not +run.compiling and time.monotonic() > run.active + patience(run) for run in running):
            for run in running:
                run.ending = f"nothing new was compiled for {patience(run):g} s"
                run.working.clear()
                if run.steps > self._last_compile + 2:  # later ranks need not wait as long to learn that
                    self.steps = self._last_compile + 2


def run_command(
    command: Command,
    profiles: Sequence[Profile],
    serve: Callable[[], object],
    *,
    on_message: Callable[[Profile, Any], object],
    variables: Callable[[Profile], Mapping[str, str]],
    ours: Sequence[Path] = (),
    parallel: int | None = None,
    is_gate: bool = False,
) -> tuple[list[Cluster], Path | None]:
    """Each process calls `serve` once it has Triton, and may write to `ours`. Also returns the log's path.

    In the value of one of `variables`, a NUL stands for a directory of the run's own.
    """
    if messages.ASSIGNMENT in os.environ:
        raise UnsupportedError("the command starts a build of its own")
    clusters = [Cluster(profile, command, is_gate) for profile in profiles]
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(Scratch())).path
        isolation = layers.Isolation(scratch, ours, _downloads(), is_optional=command.allow_writes)
        uploads.refuse_launchers(isolation.root / "bin")
        file = open_log(Path(command.log) if command.log else None)
        path = Path(stack.enter_context(file).name) if file else None
        setting = Setting(command, isolation, pickle.dumps(serve), variables, Log(file) if file else None)
        for cluster in clusters:
            stack.callback(cluster.close)
        while _start_runs(clusters, setting, parallel or usable_cores()):
            wait(
                [source for each in clusters for run in each.having("running") for source in run.sources],
                0.05,
            )
            for cluster in clusters:
                _attend(cluster, command, path, on_message)
    for cluster in clusters:
        if not any(run.compiled or run.events for run in cluster.runs.values()):
            first = cluster.runs[0]
            raise BuildError(
                f"{command.label} compiled nothing on the virtual {first.name}: {first.ending or ENDED}",
                evidence=[*first.last_lines(), *cluster.notes, *_whereabouts(path)],
                hint="it must call torch.compile or launch a Triton kernel, in a Python that has torchext",
            )
    return clusters, path


def _downloads() -> list[Path]:
    """What one rank fetches from the Hub serves the others."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    places = [home, *map(os.environ.get, ("HF_HUB_CACHE", "HF_DATASETS_CACHE"))]
    return [Path(os.path.expanduser(place)) for place in places if place]


def _start_runs(clusters: Sequence[Cluster], setting: Setting, slots: int) -> bool:
    """False once there is nothing left to run."""
    for cluster in clusters:
        cluster.advance()
        for run in cluster.having("queued"):
            if run.is_urgent or sum(len(each.having("running")) for each in clusters) < slots:
                run.start(setting, cluster.steps)
    return any(cluster.having("running") for cluster in clusters)


def _attend(
    cluster: Cluster, command: Command, log: Path | None, on_message: Callable[[Profile, Any], object]
) -> None:
    cluster.stop_if_idle()
    for run in cluster.having("running"):
        status = run.process.poll()
        if is_over := status is not None or bool(run.served or (run.ending and not run.working)):
            run.kill()
        while ready := wait(run.sources, 0):
            for process, message in (each for source in ready for each in run.read(source)):
                cluster.hear(run, process, message)
                on_message(cluster.profile, message)
            if not is_over:
                break
        if is_over:
            run.close()
        if status:
            raise BuildError(
                f"{command.label} {describe_exit(status)} on the virtual {run.name}",
                evidence=[*run.last_lines(), *_whereabouts(log)],
                hint=_advice(run, cluster),
            )
        if is_over and run.is_server and not (run.served and run.served.requests):
            raise BuildError(
                f"{command.label} did not answer its requests on the virtual {run.name}",
                evidence=[
                    run.served.what if run.served else run.ending or ENDED,
                    *run.last_lines(),
                    *cluster.notes,
                    *_whereabouts(log),
                ],
            )
    cluster.deliver()


def _whereabouts(log: Path | None) -> list[str]:
    return [f"all of its output is in {log}"] if log else []


def _advice(run: Run, cluster: Cluster) -> str | None:
    if any(
        words in line for line in run.last_lines() for words in ("Permission denied", "Read-only file system")
    ):
        return "a program that passes by libc, as static ones do, can write only under $TMPDIR here"
    if run.compiled and cluster.notes:
        return f"values are guessed there; if that is the cause, --steps {run.steps or 'N'} stops before it"
    return None
