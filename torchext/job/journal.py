"""A directory through which the processes of one job pool their counts and their background work.

Each process appends events to a file named after its line of descent, so a process can count itself
and its children, and a runner can count them all. Faults here lose a count and nothing else.
"""

import hashlib
import json
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

from torchext.processes import Scratch, process_fields

VARIABLE = "_TORCHEXT_JOURNAL"  # makes a child write to this directory
_LINEAGE = "_TORCHEXT_LINEAGE"
_MARKS_OF_A_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_STEP_ID")

Event = tuple[str, ...]


class _ThisProcess:
    def __init__(self) -> None:
        self.lineage = f"{os.environ.get(_LINEAGE, '')[-180:]}{secrets.token_hex(3)}"
        self.events: list[Event] = []
        self.said: set[str] = set()
        self.missed: set[str] = set()
        self._files: dict[Path, int] = {}

    def file_in(self, directory: Path) -> int:
        if directory not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._files[directory] = os.open(f"{directory}/{self.lineage}.events", flags, 0o644)
        return self._files[directory]


_process = _ThisProcess()


def _after_fork() -> None:
    global _process
    _process = _ThisProcess()
    if _LINEAGE in os.environ:
        os.environ[_LINEAGE] = f"{_process.lineage}-"


os.register_at_fork(after_in_child=_after_fork)


def current() -> Path | None:
    return Path(directory) if (directory := os.environ.get(VARIABLE)) else None


def join() -> None:
    """Joins the job's journal, or starts one that lasts as long as this process and its fellow ranks."""
    os.environ[_LINEAGE] = f"{_process.lineage}-"
    if not os.path.isdir(os.environ.get(VARIABLE, "")):
        with suppress(OSError):
            scratch = Scratch(_launch())
            os.environ[VARIABLE] = str(scratch.path)
            Finalize(None, scratch.close, exitpriority=-2)  # unlike atexit, also in multiprocessing's forks


def _launch() -> str | None:
    """A name that the ranks which one launcher started on this node have in common, and no other process."""
    if not any(name in os.environ for name in _MARKS_OF_A_RANK):
        return None
    # torchrun makes ATTEMPT/RANK/error.json, and a script may stand between it and the rank.
    launcher = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    if not launcher:
        started = process_fields(os.getppid())[19]
        launcher = f"{os.getppid()} {started!r}"
    return hashlib.sha256(ascii([launcher, os.uname().nodename, sys.executable]).encode()).hexdigest()[:16]


def write(*event: str) -> None:
    _process.events.append(event)
    if directory := current():
        with suppress(OSError):
            os.write(_process.file_in(directory), json.dumps(event).encode() + b"\n")


def events(directory: Path, prefix: str = "", offsets: dict[Path, int] | None = None) -> Iterator[Event]:
    """A reader that keeps `offsets` gets each event once."""
    offsets = {} if offsets is None else offsets
    with suppress(OSError):
        for path in sorted(directory.glob(f"{prefix}*.events")):
            with path.open("rb") as file:
                file.seek(offsets.setdefault(path, 0))
                *lines, _unfinished = file.read().split(b"\n")
            for line in lines:
                offsets[path] += len(line) + 1
                with suppress(ValueError):  # a full disk cut it short
                    yield tuple(json.loads(line))


def own_events() -> Iterator[Event]:
    """Those of this process and its descendants."""
    yield from list(_process.events)
    if directory := current():
        yield from events(directory, f"{_process.lineage}-")


def note_miss(key: str) -> None:
    """What this job builds after a miss was not prebuilt, and so explains no later miss."""
    _process.missed.add(key)
    if directory := current():
        with suppress(OSError):
            (directory / f"{key}.missed").touch()


def was_missed(key: str) -> bool:
    return key in _process.missed or (
        (directory := current()) is not None and (directory / f"{key}.missed").exists()
    )


def forget_misses() -> None:
    """Once serving ends, what this process has built counts as prebuilt."""
    while _process.missed:
        key = _process.missed.pop()
        if directory := current():
            with suppress(OSError):
                (directory / f"{key}.missed").unlink()


def has_enabled_ancestor() -> bool:
    return "-" in _process.lineage


def warn_once(message: str, topic: str | None = None) -> None:
    """Once a job for each topic. It goes to the log: a program that makes warnings errors must not stop."""
    if (topic := topic or message) in _process.said:
        return
    _process.said.add(topic)
    if directory := current():
        try:
            (directory / f"{hashlib.sha256(ascii(topic).encode()).hexdigest()}.said").touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError):
                return
    logging.getLogger("torchext").warning("torchext: %s", message)
