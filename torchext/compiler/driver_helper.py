"""Triton's C helper, prebuilt so that a node needs no C compiler.

Triton compiles it at first use with the absolute path of libamdhip64 in its source. Ours is compiled
with a blank of PATH_MAX bytes there, which each node fills in. It needs HIP's headers only, and those
come with Triton.
"""

import hashlib
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

from torchext.compiler.identity import python_build, triton_build, triton_root
from torchext.compiler.toolchain import run_tool
from torchext.errors import BuildError
from torchext.store import Store

HELPERS = "helpers"
MODULE = "hip_utils"
_MARK = "/*py_libhip_search_path*/"
_BLANK = "<libamdhip64>".ljust(4095, "_")


def helper_key() -> str:
    return hashlib.sha256(f"{MODULE} {triton_build()} {python_build()} {_source()}".encode()).hexdigest()


def ensure_helper(store: Store) -> str:
    """The helper's key, once the store holds it."""
    key = helper_key()
    if store.get(HELPERS, key) is None:
        with store.cache.lock(f"build {key}"):
            if store.get(HELPERS, key) is None:
                store.cache.put(HELPERS, key, _compile())
    return key


def filled_in(helper: bytes, source: str) -> bytes | None:
    """The library that Triton would build from `source`, or None if that is not the helper's source."""
    before, _, after = _source().partition(_MARK)
    path = os.fsencode(source[len(before) : len(source) - len(after)])
    if not (source.startswith(before) and source.endswith(after)) or len(path) > len(_BLANK):
        return None
    return helper.replace(_BLANK.encode(), path.ljust(len(_BLANK), b"\0"))


def _source() -> str:
    return (triton_root() / "backends/amd/driver.c").read_text("utf-8")


def _compile() -> bytes:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or shutil.which("cc")
    if compiler is None:
        raise BuildError("this machine has no C compiler")
    includes = [triton_root() / "backends/amd/include", sysconfig.get_config_var("INCLUDEPY")]
    with tempfile.TemporaryDirectory(prefix="torchext-") as directory:
        output = Path(directory, f"{MODULE}.so")
        # -O3 is Triton's own level. The helper holds its launcher, so this is on the path of every launch.
        flags = ["-O3", "-shared", "-fPIC", "-s", "-w", "-DNDEBUG", *(f"-I{path}" for path in includes)]
        run_tool(
            [compiler, *flags, "-x", "c", "-", "-o", str(output)],
            _source().replace(_MARK, _BLANK, 1).encode(),
            compiler,
        )
        helper = output.read_bytes()
    if helper.count(_BLANK.encode()) != 1:
        raise BuildError("this Triton's helper does not take the path of libamdhip64 as torchext expects")
    return helper
