"""Work done behind a running job, at low priority and one task at a time on each node.

Tasks wait as files in the job's journal, and one process drains them. So a task outlives the compile
worker that asked for it, and any of the job's processes can wait for it.
"""

import atexit
import fcntl
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchext import settings
from torchext.errors import BuildError
from torchext.processes import describe_exit, python_command
from torchext.runtime import journal
from torchext.runtime.stats import warn_once

_LINES_SHOWN = 12
_drainer: subprocess.Popen[bytes] | None = None
_reported: set[str] = set()


def submit(label: str, argv: Sequence[str], stdin: bytes = b"") -> None:
    """Queue a command. If it fails, the job gets one warning and `wait()` raises with its last output."""
    wait_at_exit()
    try:
        queue = _queue(create=True)
        assert queue
        draft = queue / f"{time.time_ns():020}-{os.getpid()}-{threading.get_native_id()}.draft"
        draft.write_bytes(pickle.dumps((label, list(argv), stdin, os.getcwd(), dict(os.environ))))
        draft.rename(draft.with_suffix(".task"))
        _start_drainer(queue)
    except OSError as error:
        warn_once(f"work for the rest of the fleet cannot be queued, and is not done: {error}")
        journal.write("lost", f"{label} could not be queued: {error}")


def wait() -> None:
    """Wait for the builds behind this job. Raises BuildError for those that failed since the last call."""
    failures = {event[1]: event[1] for event in journal.own_events() if event[0] == "lost"}
    if queue := _queue():
        _drain_until_empty(queue)
        failures.update({path.name: path.read_text("utf-8") for path in sorted(queue.glob("*.failed"))})
    new = [text for name, text in failures.items() if name not in _reported]
    _reported.update(failures)
    if new:
        more = [f"and {len(new) - 1} more"] if len(new) > 1 else []
        raise BuildError("a build for the rest of the fleet failed", evidence=[new[0], *more])


def wait_at_exit() -> None:
    """Let queued work finish before this process, and with it the journal, goes away."""
    journal.share_with_children()
    atexit.unregister(_finish)
    atexit.register(_finish)  # handlers run last to first, so this one precedes the journal's removal


def _finish() -> None:
    if multiprocessing.parent_process() and journal.has_enabled_ancestor():
        return  # a pool's worker leaves the queue to the process that started the pool
    if (queue := _queue()) and (count := len(_tasks(queue))):
        print(
            f"torchext: finishing {count} build(s) for the rest of the fleet; Ctrl-C skips them",
            file=sys.stderr,
        )
        try:
            _drain_until_empty(queue)
        except (KeyboardInterrupt, BuildError):
            print(
                f"torchext: {len(_tasks(queue))} build(s) for the rest of the fleet were not done",
                file=sys.stderr,
            )


def _queue(create: bool = False) -> Path | None:
    """A journal on a shared file system serves many nodes, and each has a cache of its own."""
    if (current := journal.current()) is None:
        if create:
            raise OSError("there is no temporary directory")
        return None
    queue = current.directory / f"queue-{socket.gethostname()}"
    if create:
        queue.mkdir(mode=0o700, exist_ok=True)  # tasks hold the environment, and get run
    return queue if queue.is_dir() else None


def _tasks(queue: Path) -> list[Path]:
    return sorted(queue.glob("*.task"))


@contextmanager
def _turn_to_drain(queue: Path) -> Iterator[bool]:
    with open(queue / "lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            yield not isinstance(error, BlockingIOError)  # without locks, work is only repeated
        else:
            yield True


def _start_drainer(queue: Path) -> bool:
    global _drainer
    if _drainer is not None and _drainer.poll() is None:
        return False
    with _turn_to_drain(queue) as idle:
        pass
    if idle:
        _drainer = subprocess.Popen(
            python_command(f"{__name__}:drain", str(queue)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
    return idle


def _drain_until_empty(queue: Path) -> None:
    starts: dict[Path, int] = {}
    while tasks := _tasks(queue):
        starts[tasks[0]] = starts.get(tasks[0], 0) + _start_drainer(queue)
        if starts[tasks[0]] > 10:
            raise BuildError("the process that runs background builds keeps dying")
        time.sleep(0.05)


def drain() -> None:
    queue = Path(sys.argv[1])
    os.nice(19)
    with suppress(KeyboardInterrupt, FileNotFoundError):  # the job has ended, and its journal is gone
        while _tasks(queue):  # again after unlocking: a task may have come in just before
            with _turn_to_drain(queue) as ours:
                if not ours:
                    return
                while tasks := _tasks(queue):
                    _run(tasks[0])


def _run(task: Path) -> None:
    label, argv, stdin, directory, environ = pickle.loads(task.read_bytes())
    try:
        done = subprocess.run(
            argv,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=directory if os.path.isdir(directory) else None,
            env={**journal.without_journal(environ), settings.ENABLE: "0"},
            check=False,
        )
        said = done.stdout.decode(errors="replace").splitlines()[-_LINES_SHOWN:]
        failure = [f"{label} {describe_exit(done.returncode)}", *said] if done.returncode else []
    except OSError as error:
        failure = [f"{label} could not be started: {error}"]
    if failure:
        task.with_suffix(".failed").write_text("\n".join(failure), "utf-8")
        if journal.is_first_to_say("a background build failed"):
            warn_once(
                "\n  ".join(["a build for the rest of the fleet failed; this job is not affected", *failure])
            )
    task.unlink()
