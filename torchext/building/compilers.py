"""For the gate: a program that runs a compiler would do so on every node."""

import os
import re
import sys
from typing import Any

from torchext.job.misses import COMPILED_ON_THE_NODE, Miss

_COMPILER = re.compile(r"(.*-)?(c\+\+|cc|g\+\+|gcc|clang(\+\+)?|amdclang(\+\+)?|hipcc|nvcc)(-\d+)?|ninja")


def count_compilers() -> None:
    """From now on. A graph's C++ kernels run one, as does an extension that is built at its first use."""

    def audit(event: str, arguments: Any) -> None:
        if event == "subprocess.Popen":
            words = [os.fsdecode(word) for word in arguments[1]]
            tool = os.path.basename(words[0])
            if _COMPILER.fullmatch(tool) and (
                "-o" in words or (tool == "ninja" and "--version" not in words)
            ):
                detail = "a pack holds no code for the CPU, and no extension"
                Miss("graph", f"that runs {tool}", COMPILED_ON_THE_NODE, detail).count()

    sys.addaudithook(audit)
