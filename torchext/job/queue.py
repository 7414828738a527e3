"""Builds for the rest of the fleet, done in the background: one process a node, at the lowest priority.

Tasks wait as files in the job's journal, so one outlives the compile worker that asked for it, and any of the
job's processes can wait for it. Whichever holds the queue's lock has a child do them. A file goes only once
its task has ended, and holds nothing of the environment: the child inherits that.
"""

import concurrent.futures.thread  # noqa: F401 (filelock needs it, and at exit it cannot be imported)
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TypeVar

from torchext import files
from torchext.errors import BuildError, TorchextError
from torchext.job import journal
from torchext.processes import Child
from torchext.store import locks

_T = TypeVar("_T")
_FAILED = "a build for the rest of the fleet failed"
_reported: set[str] = set()
_finisher: Finalize | None = None


def submit(label: str, key: str, build: Callable[[list[_T]], object], item: _T) -> None:
    """`build` gets `item`, with all others that wait for it. Tasks with one `key` are done once."""
    join()
    try:
        if (queue := _queue()) is None:
            raise OSError("there is no temporary directory")
        queue.mkdir(mode=0o700, exist_ok=True)  # tasks get run
        with files.replacing(queue / f"{key}.task") as file:
            pickle.dump((label, pickle.dumps((sys.path, os.getcwd(), build)), pickle.dumps(item)), file)
    except OSError as error:
        give_up(f"{label} could not be queued: {error}")
    else:
        with suppress(RuntimeError):  # out of threads, or exiting; `wait` and the exit still do the work
            threading.Thread(target=_work, args=(queue,), name="torchext-queue", daemon=True).start()


def give_up(failure: str) -> None:
    """The job gets one warning, and `wait()` raises."""
    journal.write("failed", failure)
    journal.warn_once(f"{_FAILED}; this job is not affected\n  {failure}", _FAILED)


def wait() -> None:
    """Wait for this job's background builds. Raises BuildError for those that failed since the last call."""
    failures = {event[1]: event[1] for event in journal.own_events() if event[0] == "failed"}
    if queue := _queue():
        while _tasks(queue):
            _work(queue)
            time.sleep(0.05)
        failures |= {str(path): path.read_text("utf-8") for path in sorted(queue.glob("*.failed"))}
    new = [text for name, text in failures.items() if name not in _reported]
    _reported.update(failures)
    if new:
        raise BuildError(_FAILED, evidence=[new[0], *([f"and {len(new) - 1} more"] if new[1:] else [])])


def join() -> None:
    """Joins the job, and lets queued work finish before this process, and with it the journal, goes away."""
    global _finisher
    journal.join()
    if _finisher:
        _finisher.cancel()  # it may be that of the process which this one was forked from
    _finisher = Finalize(None, _finish, exitpriority=-1)  # below 0: once multiprocessing's children are gone


def _finish() -> None:
    if multiprocessing.parent_process() and journal.has_enabled_ancestor():
        return  # a pool's worker leaves the queue to the process that started the pool
    if (queue := _queue()) and (count := len(_tasks(queue))):
        _say(f"finishing {count} build(s) for the rest of the fleet; Ctrl-C skips them")
        with suppress(KeyboardInterrupt, BuildError):
            wait()
        if count := len(_tasks(queue)):
            _say(f"{count} build(s) for the rest of the fleet were not done")


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"torchext: {text}\n".encode())


def _queue() -> Path | None:
    """A journal on a shared file system serves many nodes, and each has a cache of its own."""
    return (directory := journal.current()) and directory / f"queue-{os.uname().nodename}"


def _tasks(queue: Path) -> list[Path]:
    return [queue / name for name in files.names_in(queue) if name.endswith(".task")]


def _work(queue: Path) -> None:
    while _tasks(queue):  # again after unlocking: a task may have come in just before
        with locks.hold(queue / "lock", locks.Patience(), wait=False) as state:
            if state is locks.LockState.BUSY:
                return
            batches: dict[bytes, dict[Path, tuple[str, bytes]]] = {}
            for path in _tasks(queue):
                with suppress(FileNotFoundError):
                    label, build, item = pickle.loads(path.read_bytes())
                    batches.setdefault(build, {})[path] = label, item
            for build, batch in batches.items():
                _run(build, batch)


def _run(build: bytes, batch: dict[Path, tuple[str, bytes]]) -> None:
    """A model with many graphs or kernels thus starts few processes."""
    labels, items = zip(*batch.values(), strict=True)
    try:
        with Child(", ".join(dict.fromkeys(labels))) as child:
            child.start().call(_build, build, items)
    except (TorchextError, OSError) as error:
        if len(batch) > 1 and isinstance(error, BuildError):  # one bad task must not cost the others
            for half in (0, 1):
                _run(build, dict([*batch.items()][half::2]))
            return
        journal.warn_once(f"{_FAILED}; this job is not affected\n  {error}", _FAILED)
        try:
            with files.replacing(min(batch).with_name(f"{time.time_ns()}.failed")) as file:
                file.write(str(error).encode(errors="backslashreplace"))
        except OSError:
            give_up(str(error))
    for path in batch:
        path.unlink(missing_ok=True)


def _build(build: bytes, items: tuple[bytes, ...]) -> None:
    os.nice(19)
    sys.path[:], directory, function = pickle.loads(build)
    with suppress(OSError):
        os.chdir(directory)
    function([pickle.loads(item) for item in items])
