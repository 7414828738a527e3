"""AITER's templates, which `compile_lib` builds with make into a folder that is named after their arguments.

That folder is in the user's home, and its name holds no GPU. So what lies there is checked before it is used.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torchext.builders import Active
from torchext.builders.aiter_modules import this_gpu
from torchext.bundle.device_code import misfit
from torchext.modules.request import Request
from torchext.patching import Patches, require

_FILENAME = "lib.so"


def patch(patches: Patches, utils: Any, active: Active) -> None:
    for name in ("AITER_CORE_DIR", "BUILD_DIR", "CK_DIR", "GPU_ARCH"):
        require(utils, name)
    served: dict[str, Path] = {}

    def through_the_store(original: Any) -> Any:
        def compile_lib(
            src_file: str, folder: str, includes: Any = None, sources: Any = None, cxxflags: Any = None
        ) -> None:
            if (server := active()) is None or "chip_info" not in sys.modules:
                original(src_file, folder, includes, sources, cxxflags)
                return
            taken = [*(includes or ()), *(sources or ())]
            request = Request(
                "AITER",
                folder.rpartition("_")[0] or folder,
                target := this_gpu()[0],
                [each for each in taken if os.path.isfile(each)],
                {"cxxflags": cxxflags or ()},
                {"its template, or an argument of it,": src_file},
                [utils.CK_DIR, utils.AITER_CORE_DIR, *filter(os.path.isdir, taken)],
                [utils.__file__],
            )

            def build(scratch: Path) -> Path:
                with Patches() as afresh:
                    afresh.set(utils, "BUILD_DIR", str(scratch))
                    afresh.set(utils, "GPU_ARCH", target)
                    original(src_file, folder, includes, sources, cxxflags)
                return scratch / folder / _FILENAME

            served[folder] = server.look_up(request, build, Path(utils.BUILD_DIR), _FILENAME)

        return compile_lib

    def unless_unfit(original: Any) -> Any:
        @functools.cache
        def is_prebuilt(folder: str) -> bool:
            library, server = Path(utils.BUILD_DIR, folder, _FILENAME), active()
            if original(folder):
                return False
            if not server or "chip_info" not in sys.modules:
                return True
            return not (server.ignores(library) or misfit(library.read_bytes(), this_gpu()[0]))

        return lambda folder: folder not in served and not is_prebuilt(folder)

    def from_the_store(original: Any) -> Any:
        @functools.cache
        def run_lib(func_name: str, folder: str | None = None) -> Any:
            library = served.get(folder or func_name)
            return (
                getattr(ctypes.CDLL(str(library), os.RTLD_LAZY), func_name)
                if library
                else original(func_name, folder)
            )

        return run_lib

    patches.wrap(
        utils,
        "compile_lib",
        through_the_store,
        needs=["src_file", "folder", "includes", "sources", "cxxflags"],
    )
    patches.wrap(utils, "not_built", unless_unfit, needs=["folder"])
    patches.wrap(utils, "run_lib", from_the_store, needs=["func_name", "folder"])
