"""One profile's runs of a command: one for each rank that it takes to meet every kind."""

import collections
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from torchext.compiler.recipe import KernelConfigs
from torchext.errors import BuildError, UnsupportedError
from torchext.gpu.state import Barrier, Fetch, Group, Peer, Post
from torchext.rehearsal import lengths, messages, ranks
from torchext.rehearsal.command import Call, Command
from torchext.rehearsal.run import Run
from torchext.sandbox import layers
from torchext.sandbox.starts import Unseen
from torchext.store.entry import GRAPHS, form_of
from torchext.targets import Profile
from torchext.targets.installed import local_software

_IDLES_BEFORE_THE_FIRST_COMPILE = 15
_MOST_RUNS = 256  # of one profile, unless they are asked for


class Cluster:
    """One profile's ranks, and what they have told."""

    def __init__(self, profile: Profile, command: Command, is_gate: bool) -> None:
        self.profile, self.command, self._is_gate = profile, command, is_gate
        self.world = command.world
        self.runs: dict[int, Run] = {}
        self.entries: dict[tuple[str, str], None] = {}
        self.notes: dict[str, None] = {}
        self.refusals: dict[str, None] = {}
        self.peak = 0
        self.steps = command.steps
        self.groups: set[tuple[int, ...]] = set()
        self._lengths = lengths.Lengths(any_size=command.any_size, is_bounded=not command.ranks)
        self._widened: set[int] = set()
        self._last_compile = 0  # the step that it followed
        self._posts: dict[Any, list[Any]] = collections.defaultdict(list)
        self._taken = collections.Counter[Fetch]()
        self._waiting: list[tuple[Run, Connection, Fetch]] = []
        self._plan = self._choose()

    def having(self, state: str) -> list[Run]:
        return [run for run in self.runs.values() if run.state == state]

    @property
    def omission(self) -> str | None:
        """What it has left out for lengths that differ by rank, and may have by being stopped."""
        runs, parts = self.runs.values(), []
        if (function := self._lengths.differ_in) and not self.command.any_size:
            parts += [
                f"sizes differ by rank in {function}, so ranks start on dynamic graphs, as with --any-size"
            ]
        if not self.runs[0].served and any(run.ending for run in runs):
            more = "an evaluation, a short last batch or other sizes"
            more += ", and a second step needs more memory" if max(run.steps for run in runs) == 1 else ""
            parts += [f"the command was stopped; a longer run might add {more}"]
        return ". Also, ".join(parts) or None

    def close(self) -> None:
        for run in self.having("running"):
            run.close()

    def advance(self) -> None:
        while len(self.having("over")) == len(self.runs) and (chosen := next(self._plan, None)) is not None:
            for rank in sorted(chosen):
                self._want(rank)

    def _choose(self) -> Iterator[Iterable[int]]:
        yield [0]
        yield self.command.chosen_ranks(self.world.size if self.world else 1)
        if self.world:
            compiled = {rank: run.compiled for rank, run in self.runs.items()}
            for chosen in ranks.explore(ranks.dimensions(self.world, self.groups), compiled, self._widened):
                yield chosen
                compiled |= {rank: self.runs[rank].compiled for rank in chosen}
            if self._is_gate:  # and one that the build is unlikely to have traced
                yield [self.world.size // 2]

    def _want(self, rank: int) -> Run:
        if rank not in self.runs and len(self.runs) >= _MOST_RUNS and not self.command.ranks:
            raise BuildError(
                f"{_MOST_RUNS} ranks of {self.command.label} have been traced, and more may differ",
                hint="keep the rank out of compiled code, or pass --ranks all",
            )
        return self.runs.setdefault(rank, Run(self.command, self.profile, rank))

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
            case Group(members):
                self.groups.add(members)
                run.working.add(process)
            case messages.Compiling(is_on):
                run.compiling[process] += 1 if is_on else -1
                self._compiled(run, process, [])
            case messages.Graphs(entries, refusals):
                self.entries |= dict.fromkeys(entries)
                self.refusals |= dict.fromkeys(refusals)
                self._compiled(
                    run, process, [*(each for each in entries if form_of(each[0]) == GRAPHS), *refusals]
                )
            case lengths.Meeting(signature):
                with suppress(OSError):
                    process.send(self._lengths.hints_for(run.rank, signature))
            case lengths.Keeping(signature):
                with suppress(OSError):
                    process.send(self._lengths.keep(run.rank, signature))
            case lengths.Widened():
                self._widened.add(run.rank)
            case KernelConfigs():
                self._compiled(run, process, [recipe.key for recipe in message.recipes])
            case messages.Kernel(key):
                self._compiled(run, process, [key])
            case messages.Note(text) | Unseen(text):
                self.notes[text] = None
            case messages.Peak(size):
                self.peak = max(self.peak, size)
            case messages.Step(number):
                run.steps, run.is_stuck = max(run.steps, number), False
            case messages.Stop(why):
                run.working.discard(process)
                run.ending = why
            case messages.Serving():
                run.is_server, run.active = True, time.monotonic()
            case messages.Served() if run.is_server:  # a program may have an HTTP server for something else
                run.served = message
            case Post(sender, channel, value):
                self._posts[sender, channel].append(value)
            case Fetch(receiver, sender, channel):
                if receiver == 0 and isinstance(channel, Barrier):
                    self._posts[0, channel].append(layers.contents(run.layer))
                self._waiting.append((run, process, message))
                if self.world:
                    self._want(sender).is_urgent = True
            case Peer(rank) if self.world:
                self._want(rank)

    def _compiled(self, run: Run, process: Connection, keys: Iterable[object]) -> None:
        run.compiled.update(keys)
        run.working.add(process)
        run.is_stuck = False
        run.active, self._last_compile = time.monotonic(), max(self._last_compile, run.steps)

    def deliver(self) -> None:
        for waiter in list(self._waiting):
            run, process, fetch = waiter
            posts, sender = self._posts[fetch.sender, fetch.channel], self.runs.get(fetch.sender)
            if self._taken[fetch] < len(posts) or (sender and sender.state == "over" and not sender.ending):
                value = posts[self._taken[fetch]] if self._taken[fetch] < len(posts) else None
                self._taken[fetch] += 1
                if isinstance(fetch.channel, Barrier):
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
        running, idle = self.having("running"), self.command.idle
        if isinstance(self.command, Call):  # ours, so it ends by itself
            for run in running:
                run.abort_if_hung()
            return

        def patience(run: Run) -> float:
            return idle if run.compiled and not run.is_server else idle * _IDLES_BEFORE_THE_FIRST_COMPILE

        if all(not +run.compiling and time.monotonic() > run.active + patience(run) for run in running):
            for run in running:
                run.ending = f"nothing new was compiled for {patience(run):g} s"
                run.working.clear()
                if run.steps > self._last_compile + 2:  # later ranks need not wait as long to learn that
                    self.steps = self._last_compile + 2
