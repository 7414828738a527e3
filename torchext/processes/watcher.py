"""Ends a job, with its daemons, if the process that runs it is killed.

A daemon leaves its parent, group and session, and may clear or overwrite its environment. It keeps its
resource limits. So the job's mark is a random, huge value of a limit that Linux no longer applies.
"""

import os
import resource
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torchext.processes.family import descendants, everyone, kill_all
from torchext.processes.supervision import starting

_RLIMIT_LOCKS = 10
_NAME = "torchext.processes.watcher"
_WAIT = 'trap "" HUP TERM; read -r _; exec "$@"'  # its input ends with us, and only then does Python start


@contextmanager
def watching(folders: Sequence[Path]) -> Iterator[Callable[[], None] | None]:
    """Gives the `preexec_fn` of the job's command. If we die in the block, the job and `folders` go too."""
    mark, watcher, null = (1 << 61) + secrets.randbits(61), None, subprocess.DEVNULL
    if resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        with suppress(OSError), starting:  # with no shell, the job still runs
            watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT, "sh", sys.executable, "-m", _NAME, str(mark), *folders],
                stdin=subprocess.PIPE, stdout=null, stderr=null,
                cwd=Path(__file__).parents[2], start_new_session=True,
            )  # fmt: skip
    if watcher is None:
        yield None
        return
    with watcher:
        try:
            yield partial(resource.setrlimit, _RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        finally:
            watcher.kill()


def _job(mark: int) -> set[int]:
    marked = set()
    for pid, _ in everyone():
        with suppress(OSError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                marked.add(pid)
    found = marked | descendants(marked)
    cleaners = set(filter(_cleans_up, found))
    return found - cleaners - descendants(cleaners)


def _cleans_up(pid: int) -> bool:
    """The job's own watchers, and the shells of its `Scratch` folders, end by themselves after it."""
    with suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        return _NAME.encode() in words or os.readlink(f"/proc/{pid}/fd/0").endswith("/.held")
    return False


if __name__ == "__main__":
    kill_all(partial(_job, int(sys.argv[1])))
    for folder in sys.argv[2:]:  # the job may have made them again since their own shells removed them
        shutil.rmtree(folder, ignore_errors=True)
