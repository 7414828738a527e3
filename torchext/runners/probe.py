"""Asks a question of a Python in a child process, which may print anything, crash or hang."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchext.errors import TorchextError

# The answer goes to a file, because libraries print as they load. Their exit handlers are skipped.
# A checkout in the working directory must not stand in for an installed package.
_PREAMBLE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def answer(value, path=sys.argv.pop(1)):
    with open(path, "w") as file:
        json.dump(value, file)
    os._exit(0)
"""


class ProbeFailure(TorchextError):
    """The message says how the child ended, and the evidence is the end of its output."""


def ask(
    python: str, script: str, args: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None
) -> Any:
    """Runs `script`, and returns the value that it passes to `answer`."""
    with tempfile.TemporaryDirectory(prefix="torchext-probe-") as scratch:
        reply, output = Path(scratch, "reply"), Path(scratch, "output")
        try:
            with output.open("wb") as file:
                child = subprocess.Popen(
                    [python, "-c", _PREAMBLE + script, str(reply), *args],
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
        except OSError as error:
            raise ProbeFailure(f"could not start: {error.strerror}") from None
        ending = _wait(child, seconds)
        with contextlib.suppress(OSError, ValueError):
            return json.loads(reply.read_bytes())
        raise ProbeFailure(ending, evidence=output.read_text(errors="replace").splitlines()[-8:])


def _wait(child: "subprocess.Popen[bytes]", seconds: float) -> str:
    try:
        code = child.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"gave no answer in {seconds:g} s"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended with exit code {code}"
