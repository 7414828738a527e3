"""Hits, builds and misses."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from torchext.job import journal
from torchext.job.misses import Miss, grouped

_thread = threading.local()


@dataclass(frozen=True)
class Stats:
    hits: int  # kernels served from a pack or a cache
    builds: int  # kernels compiled for this GPU; a miss whose kernel another process built is not one
    misses: Mapping[str, int]  # kernels, by reason
    graph_hits: int
    graph_misses: Mapping[str, int]
    details: tuple[Miss, ...]  # each distinct miss, the kernels' last
    frame_hits: int = 0
    frame_misses: Mapping[str, int] = field(default_factory=dict)
    frame_details: tuple[Miss, ...] = ()  # apart, since such a miss compiles nothing
    module_hits: int = 0
    module_misses: Mapping[str, int] = field(default_factory=dict)
    skippable_seconds: float = 0.0  # of tracing what has stored frames, in the process that had the most

    @classmethod
    def of(cls, events: Iterable[journal.Event]) -> "Stats":
        counts = Counter(events)
        misses = {Miss(*event[1:]): count for event, count in counts.items() if event[0] == "miss"}

        def total(what: str, kind: str) -> int:
            return sum(count for event, count in counts.items() if event[:2] == (what, kind))

        def by_reason(kind: str) -> dict[str, int]:
            reasons = Counter[str]()
            for miss, count in misses.items():
                reasons[miss.reason] += count if miss.kind == kind else 0
            return dict((+reasons).most_common())

        kernels = (total("hit", "kernel"), total("build", "kernel"), by_reason("kernel"))
        frames = tuple(miss for miss in misses if miss.kind == "frame")
        others = sorted(
            (miss for miss in misses if miss.kind != "frame"), key=lambda miss: miss.kind == "kernel"
        )
        graphs = (total("hit", "graph"), by_reason("graph"), tuple(others))
        modules = (total("hit", "module"), by_reason("module"))
        traced = defaultdict[str, float](float)
        for _, process, seconds in (event for event in counts.elements() if event[0] == "traced"):
            traced[process] += float(seconds)
        skippable = round(max(traced.values(), default=0.0), 3)
        return cls(*kernels, *graphs, total("hit", "frame"), by_reason("frame"), frames, *modules, skippable)

    def summary(self) -> str:
        line = f"kernels: {_counts(self.hits, self.misses)}, {self.builds} built"
        if self.graph_hits or self.graph_misses:
            line += f"; graphs: {_counts(self.graph_hits, self.graph_misses)}"
        if self.frame_hits or self.frame_misses:
            line += f"; frames: {_counts(self.frame_hits, self.frame_misses)}"
        if self.module_hits or self.module_misses:
            line += f"; modules: {_counts(self.module_hits, self.module_misses)}"
        if self.skippable_seconds >= 1:
            line += f"; --skip-tracing would have saved about {self.skippable_seconds:.0f} s"
        return line

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n  ".join([self.summary(), *map(str, self.frame_details), *grouped(self.details)])


def _counts(hits: int, misses: Mapping[str, int]) -> str:
    reasons = ", ".join(f"{count} {reason}" for reason, count in misses.items())
    return f"{hits} hit, {sum(misses.values())} missed" + (f" ({reasons})" if reasons else "")


def stats() -> Stats:
    """The hits, builds and misses of this process and of its children, such as Inductor's compile workers."""
    return Stats.of(journal.own_events())


def count_hit(kind: str, name: str) -> None:
    journal.write("hit", kind, name)


def count_build(kind: str, name: str) -> None:
    journal.write("build", kind, name)


def count_needless_trace(seconds: float) -> None:
    journal.write("traced", str(os.getpid()), f"{seconds:.3f}")


def seconds_of_compiles() -> float:
    """This thread's, so far."""
    return getattr(_thread, "seconds", 0.0)


@contextmanager
def count_seconds(kind: str) -> Iterator[None]:
    """Around a compile. What this thread counts meanwhile, for a graph's kernels, is not counted twice."""
    started, counted = time.monotonic(), seconds_of_compiles()
    try:
        yield
    finally:
        own = counted + time.monotonic() - started - seconds_of_compiles()
        _thread.seconds = seconds_of_compiles() + own
        journal.write("seconds", kind, f"{own:.3f}")
