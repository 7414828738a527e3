"""Which processes descend from which, and how to end them all."""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from torchext.processes.supervision import process_fields


def everyone() -> Iterator[tuple[int, list[bytes]]]:
    """Each process of this machine, with its `process_fields`."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            yield pid, process_fields(pid)


def lineage(pid: int) -> Iterator[tuple[int, list[bytes]]]:
    """It and its ancestors below this process, each with its `process_fields`. OSError if one has ended."""
    while True:
        yield pid, (fields := process_fields(pid))
        if (pid := int(fields[1])) in (0, os.getpid()):
            return


def descendants(ancestors: Collection[int]) -> set[int]:
    """A daemon is among them only if an ancestor is a subreaper."""
    parents, found = {pid: int(fields[1]) for pid, fields in everyone()}, set[int]()
    while ancestors := {pid for pid, parent in parents.items() if parent in ancestors} - found:
        found |= ancestors
    return found


def kill_all(find: Callable[[], set[int]]) -> None:
    """They are stopped first, until `find` gives no new one, so that none forks or is orphaned meanwhile."""

    def send(pids: set[int], number: int) -> None:
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, number)

    stopped: set[int] = set()
    while new := find() - stopped:
        send(new, signal.SIGSTOP)
        stopped |= new
    send(stopped, signal.SIGKILL)
