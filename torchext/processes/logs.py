"""The file that keeps a command's output."""

import contextlib
import os
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import BinaryIO

from torchext.errors import UsageError

_NO_LOGS = (b"PK\3\4", b"__CLANG_OFFLOAD_BUNDLE__")
_LOG_SECONDS = 14 * 24 * 3600  # how long a log that nobody named is kept after its last line


class Log:
    """A file that both streams go to. A full disk ends the log, and not the job."""

    def __init__(self, file: BinaryIO) -> None:
        self._file: BinaryIO | None = file
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._file is None:
                return
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                name, self._file = self._file.name, None
                with contextlib.suppress(OSError):
                    print(f"warning: {name} ends here: {error.strerror}", file=sys.stderr)


def open_named_log(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if file.read(32).startswith(_NO_LOGS):
                    raise OSError("it is a pack, a checkpoint or a kernel, which more text would damage")
        return path.absolute().open("ab", buffering=0)
    except OSError as error:
        raise UsageError(f"the log {path} cannot be written", evidence=[str(error)]) from None


def open_log(path: Path | None) -> BinaryIO | None:
    """That file, or a new one among this user's logs."""
    if path:
        return open_named_log(path)
    from platformdirs import user_log_path

    directory = user_log_path("torchext")
    name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.uname().nodename}-{os.getpid()}.log"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in directory.glob("run-*.log"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > _LOG_SECONDS:
                    old.unlink()
        return (directory / name).open("ab", buffering=0)
    except OSError as error:
        warnings.warn(f"this run has no log, unless --log names one: {error}", stacklevel=3)
        return None
