"""Runs a compiler or its like, from its input to its output."""

import os
import re
import subprocess
from collections.abc import Sequence

from torchext.errors import BuildError
from torchext.processes.supervision import describe_exit, failure, supervised

# clang would take flags from these, and the same inputs would no longer give the same code.
_HIDDEN_VARIABLES = ("CCC_OVERRIDE_OPTIONS", "OFFLOAD_BUNDLER_COMPRESS")


def run_tool(
    command: Sequence[str], stdin: bytes, label: str, seconds: float = 1800, **variables: str
) -> bytes:
    environ = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES} | variables
    environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"  # a crash would spend seconds on its stack trace
    pipe = subprocess.PIPE
    try:
        with supervised(command, env=environ, stdin=pipe, stdout=pipe, stderr=pipe) as tool:
            output, said = tool.communicate(stdin, seconds)
    except subprocess.TimeoutExpired:
        raise BuildError(f"{label} did not finish in {seconds:.0f} s") from None
    except OSError as error:
        raise BuildError(f"{label} cannot be started: {error.strerror}") from None
    if tool.returncode:
        message = re.split(r"PLEASE submit|Stack dump", said.decode(errors="replace"))[0]
        raise failure(f"{label} {describe_exit(tool.returncode)}", first_lines(message), tool.returncode)
    return bytes(output)


def first_lines(output: str) -> list[str]:
    return [*dict.fromkeys(line[:240] for line in output.splitlines() if line.strip(" ^~|"))][:6]
