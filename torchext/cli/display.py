"""Progress on stderr: animated on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from torchext.cli.result import say
from torchext.progress import Progress

_SECONDS_BEFORE_A_LINE = 1.0
_SECONDS_BETWEEN_LINES = 10.0


class _Lines(Progress):
    """Work that is over at once says nothing."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}

    def update(self, task: str, done: int, total: int | None = None) -> None:
        now = time.monotonic()
        if now > self._due.setdefault(task, now + _SECONDS_BEFORE_A_LINE):
            self._due[task] = now + _SECONDS_BETWEEN_LINES
            say(f"{task}: {done} of {total}" if total else f"{task}: {done}")


class _Bars(Progress):
    def __init__(self, display: bars.Progress) -> None:
        self._display = display
        self._tasks: dict[str, bars.TaskID] = {}
        self._lock = threading.Lock()

    def update(self, task: str, done: int, total: int | None = None) -> None:
        with self._lock:
            if task not in self._tasks:
                self._tasks[task] = self._display.add_task(task, total=total)
            self._display.update(self._tasks[task], completed=done, total=total)


@contextmanager
def show_progress() -> Iterator[Progress]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield _Lines()
        return
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        yield _Bars(display)
