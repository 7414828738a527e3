"""Triton's C helper, prebuilt so that a node needs no C compiler.

Triton compiles it at first use with the absolute path of libamdhip64 in its source. Ours is compiled
with a blank of PATH_MAX bytes there, which each node fills in. It needs HIP's headers only, and those
come with Triton.

Triton 3.5 and 3.6 also compile a launcher for each list of argument types, with the same path in it.
A node that needs one builds it likewise, so that a recording carries it.
"""

import hashlib
import os
import re
import shutil
import sysconfig
import tempfile
from pathlib import Path

from torchext.errors import BuildError
from torchext.processes import run_tool
from torchext.store import Store
from torchext.store.entry import HELPERS
from torchext.targets.installed import python_abi, triton_identity, triton_root

MODULE = "hip_utils"
_LAUNCHER = "__triton_launcher"
_PATH = re.compile(r'(?<=hipLibSearchPaths\[\] = \{").*(?="\};)')
_MARK = "/*py_libhip_search_path*/"
_BLANK = "<libamdhip64>".ljust(4095, "_")


def ensure_helper(store: Store) -> str:
    """The helper's key, once the store holds it."""
    source = (triton_root() / "backends/amd/driver.c").read_text("utf-8")
    _ensure(store, MODULE, source)
    return _key(MODULE, source)


def library_for(store: Store, name: str, source: str, *, record: bool) -> bytes | None:
    """The library that Triton would build from `source`. With `record`, a new launcher enters the cache."""
    if name not in (MODULE, _LAUNCHER) or not (found := _PATH.search(source)):
        return None
    marked, path = _PATH.sub(_MARK, source, count=1), os.fsencode(found[0])
    if record and name == _LAUNCHER:
        library: bytes | None = _ensure(store, name, marked)
    else:
        library = store.get(HELPERS, _key(name, marked))
    if library is None or len(path) > len(_BLANK):
        return None
    return library.replace(_BLANK.encode(), path.ljust(len(_BLANK), b"\0"))


def _key(name: str, source: str) -> str:
    return hashlib.sha256(f"{name} {triton_identity()} {python_abi()} {source}".encode()).hexdigest()


def _ensure(store: Store, name: str, source: str) -> bytes:
    key = _key(name, source)
    if (library := store.get(HELPERS, key)) is None:
        with store.cache.lock(f"build {key}"):
            if (library := store.get(HELPERS, key)) is None:
                store.cache.put(HELPERS, key, library := _compile(source))
    return library


def _compile(source: str) -> bytes:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or shutil.which("cc")
    if compiler is None:
        raise BuildError("this machine has no C compiler")
    includes = [triton_root() / "backends/amd/include", sysconfig.get_config_var("INCLUDEPY")]
    with tempfile.TemporaryDirectory(prefix="torchext-") as directory:
        output = Path(directory, f"{MODULE}.so")
        # -O3 is Triton's own level. The helper holds its launcher, so this is on the path of every launch.
        flags = ["-O3", "-shared", "-fPIC", "-s", "-w", "-DNDEBUG", *(f"-I{path}" for path in includes)]
        command = [compiler, *flags, "-x", "c", "-", "-o", str(output)]
        run_tool(command, source.replace(_MARK, _BLANK, 1).encode(), compiler, TMPDIR=directory)
        helper = output.read_bytes()
    if helper.count(_BLANK.encode()) != 1:
        raise BuildError("this Triton's helper does not take the path of libamdhip64 as torchext expects")
    return helper
