"""Helpers for the tests of runners."""

import json
import os
import subprocess
import sys

from torchext.runners import System
from torchext.targets import PROFILES

TORCHEXT = [sys.executable, "-m", "torchext"]


def node(gpu=None, count=8, **environ):
    """A machine with these GPUs and variables, and no others."""
    return System(found=(PROFILES[gpu],) * count if gpu else (), environ={"PATH": os.defpath, **environ})


def torchext(*arguments, **options):
    return subprocess.run(
        [*TORCHEXT, *map(str, arguments)], capture_output=True, text=True, timeout=600, check=False, **options
    )


def document(finished):
    """The one JSON document that is all of stdout."""
    return json.loads(finished.stdout)


def write_program(path, text, interpreter="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}\n")
    path.chmod(0o755)
    return path
