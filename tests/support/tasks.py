"""Functions for children to run. Importing this module is quick."""

import os
import subprocess
import time
from pathlib import Path

from torchext.errors import BuildError
from torchext.processes import send


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def build_when_told(directories):
    """With a process of its own, as a build has. It goes on once the file `go` exists."""
    for directory in map(Path, directories):
        compiler = subprocess.Popen(["sleep", "600"])
        (directory / "draft").write_text(f"{os.getpid()} {compiler.pid}")
        (directory / "draft").rename(directory / "started")
        until((directory / "go").exists)
        (directory / "built").touch()


def build_or_fail(paths):
    for path in paths:
        if "bad" in os.path.basename(path):
            raise BuildError(f"{os.path.basename(path)} fails at priority {os.nice(0)}")
        Path(path).touch()


def meet_a_fault(index):
    from torchext.doctor.results import CheckResult

    send(CheckResult("add", "passed"))
    send(CheckResult("matmul", "started"))
    os.write(2, b"Memory access fault")
    os.kill(os.getpid(), 9)
