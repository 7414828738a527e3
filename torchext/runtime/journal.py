"""A directory through which the processes of one job pool their counts and their background work.

Each process appends events to a file named after its line of descent, so a process can count itself
and its children, and a runner can count them all. Faults here lose a count and nothing else.
"""

import atexit
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchext.runtime.stats import Stats

_DIRECTORY = "_TORCHEXT_JOURNAL"
_LINEAGE = "_TORCHEXT_LINEAGE"

Event = tuple[str, ...]


class Journal:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    @property
    def environ(self) -> dict[str, str]:
        """The variables that make a child write here."""
        return {_DIRECTORY: str(self.directory)}

    def stats(self) -> "Stats":
        from torchext.runtime.stats import Stats

        return Stats.of(self.events())

    def events(self, prefix: str = "") -> Iterator[Event]:
        with suppress(OSError):
            for path in sorted(self.directory.glob(f"{prefix}*.events")):
                for line in path.read_bytes().splitlines():
                    with suppress(ValueError):  # the last line of a killed process
                        yield tuple(json.loads(line))


class _ThisProcess:
    def __init__(self) -> None:
        self.token = secrets.token_hex(3)
        self.lineage = f"{os.environ.get(_LINEAGE, '')[-180:]}{self.token}"
        self.events: list[Event] = []
        self.said: set[str] = set()
        self._files: dict[str, int] = {}

    def file_in(self, directory: str) -> int:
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


def current() -> Journal | None:
    directory = os.environ.get(_DIRECTORY)
    return Journal(directory) if directory else None


def share_with_children() -> None:
    """Joins the job's journal, or starts one that lasts as long as this process."""
    os.environ[_LINEAGE] = f"{_process.lineage}-"
    if not os.path.isdir(os.environ.get(_DIRECTORY, "")):
        with suppress(OSError):
            os.environ[_DIRECTORY] = tempfile.mkdtemp(prefix="torchext-journal-")
            atexit.register(_remove, os.environ[_DIRECTORY], os.getpid())


def write(*event: str) -> None:
    _process.events.append(event)
    if directory := os.environ.get(_DIRECTORY):
        with suppress(OSError):
            os.write(_process.file_in(directory), json.dumps(event).encode() + b"\n")


def own_events() -> Iterator[Event]:
    """Those of this process and its descendants."""
    yield from list(_process.events)
    if journal := current():
        yield from journal.events(f"{_process.lineage}-")


def has_enabled_ancestor() -> bool:
    return "-" in _process.lineage


def is_first_to_say(message: str) -> bool:
    """True once a job, so that a warning is not repeated by every rank and compile worker."""
    if message in _process.said:
        return False
    _process.said.add(message)
    if journal := current():
        try:
            (journal.directory / f"{hashlib.sha256(message.encode()).hexdigest()}.said").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def _remove(directory: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)


def without_journal(environ: dict[str, str]) -> dict[str, str]:
    """For a child whose hits and misses are not the job's."""
    return {name: value for name, value in environ.items() if name not in (_DIRECTORY, _LINEAGE)}
