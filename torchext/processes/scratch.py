"""Temporary directories that go when their processes do, however those end."""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from torchext.processes.supervision import starting

# Its input ends when the last holder is gone. A child that died with the holder may still have been writing.
_JANITOR = """trap "" HUP TERM; read -r _; command -p rm -rf -- "$0" ||
    { sleep 1; command -p chmod -R u+rwX -- "$0"; command -p rm -rf -- "$0"; }"""


class Scratch:
    """A private directory. This user's processes that give one `name` share it, and the last removes it."""

    def __init__(self, name: str | None = None) -> None:
        self._shared = _shared_directory(name) if name else None
        self.path = self._shared or Path(tempfile.mkdtemp(prefix="torchext-"))
        self._fifo, self._held = self.path / ".held", ExitStack()
        self.holders: list[int] = []  # it also stays for any process that is given these descriptors
        with suppress(OSError):  # with no shell, it is still removed by `close`
            with suppress(FileExistsError):
                os.mkfifo(self._fifo)
            self.holders.append(os.open(self._fifo, os.O_RDWR))
            self._held.callback(os.close, *self.holders)
            with starting, open(self._fifo, "rb") as watched:
                janitor = self._janitor(watched)
            self._held.enter_context(janitor)
            self._held.callback(janitor.kill)

    def close(self) -> None:
        self._held.close()
        if not (self._shared and self._is_held()):
            shutil.rmtree(self.path, ignore_errors=True)
            with suppress(OSError):
                if not self._shared and self.path.exists():  # it has directories that are read-only
                    self._janitor(subprocess.DEVNULL).wait()

    def _janitor(self, watched: IO[bytes] | int) -> "subprocess.Popen[bytes]":
        command, null = ["/bin/sh", "-c", _JANITOR, str(self.path)], subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=watched, stdout=null, stderr=null, env={}, cwd="/", start_new_session=True
        )

    def _is_held(self) -> bool:
        with suppress(OSError), open(os.open(self._fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as fifo:
            return fifo.read(1) is None
        return False


def _shared_directory(name: str) -> Path | None:
    """None unless it is ours alone: anyone can create this name."""
    path = Path(tempfile.gettempdir(), f"torchext-{name}")
    with suppress(FileExistsError):
        path.mkdir(0o700)
    status = path.lstat()
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return path if is_ours else None
