"""Running the torchext command, and toolchains that misbehave."""

import json
import os
import subprocess
import sys
from pathlib import Path

from torchext.compiler.toolchain import find_toolchain

TESTS = Path(__file__).parents[1]
EXAMPLE = f"{TESTS.parent / 'examples/transformer.py'}:make"
EXTENDED = bool(os.environ.get("TORCHEXT_TEST_EXTENDED"))  # by scripts/extended, for the largest samples


def python(*arguments, env=None, **options):
    environ = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")]),
        **(env or {}),
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environ, capture_output=True, text=True, timeout=600, **options)


def torchext(*arguments, **options):
    return python("-m", "torchext", *arguments, **options)


def document(*arguments, **options):
    done = torchext(
        *arguments[: (at := [*arguments, "--"].index("--"))], "--json", *arguments[at:], **options
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def faulty_toolchain(directory, *, clang="", bundler=""):
    """The real tools behind scripts. Each script's lines run first, once the file `broken` exists."""
    real = find_toolchain()
    directory.mkdir()
    for name, tool, fault in [("clang", real.clang, clang), ("clang-offload-bundler", real.bundler, bundler)]:
        (directory / name).write_text(
            f'#!/bin/sh\nif [ -e "{directory}/broken" ]; then :\n{fault}\nfi\nexec "{tool}" "$@"\n'
        )
        (directory / name).chmod(0o755)
    return directory / "clang"
