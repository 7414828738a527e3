"""AITER's modules, which `aiter.jit.core.build_module` builds into the folder that it then loads them from.

It would take whatever lies there later, with no look at a source or a flag. So this process gets a folder of
its own, with links to the modules that the image has prebuilt and to those from the store.
"""

import importlib
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchext.builders import Active
from torchext.job import journal
from torchext.modules.request import Request
from torchext.patching import Patches, require

_NEEDS = ["md_name", "srcs", "blob_gen_cmd", "extra_include", "is_python_module", "is_standalone"]


def this_gpu() -> tuple[str, int]:
    """Its target and its compute units, as AITER finds them: without starting HIP."""
    chip = sys.modules["chip_info"]
    return getattr(chip, "get_gfx_runtime", chip.get_gfx)(), chip.get_cu_num()


def _files(places: list[str]) -> Iterator[str]:
    for place in map(Path, places):
        yield from map(str, filter(Path.is_file, sorted(place.iterdir()) if place.is_dir() else [place]))


def _request(core: Any, given: dict[str, Any]) -> Request:
    roots = {
        "<CK>": core.CK_3RDPARTY_DIR,
        "<AITER's sources>": core.AITER_META_DIR,
        "<AITER>": core.AITER_ROOT_DIR,
    }
    target, compute_units = this_gpu()

    def portable(value: Any) -> str:
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        for label, root in [("<built>", core.bd_dir), *roots.items()]:
            text = re.sub(f"{re.escape(root)}/*", f"{label}/", text)
        return text

    flags = {
        name: [portable(value)] for name, value in given.items() if name not in ("srcs", "verbose") and value
    }
    flags["AITER's GPU"] = [core.get_gfx()]
    if given["blob_gen_cmd"]:  # it may keep only the kernels that were tuned for so many
        flags["compute units"] = [str(compute_units)]
    scripts = [core.__file__, inspect.getfile(core._jit_compile)]
    folders = [*roots.values(), *given["extra_include"]]
    return Request("AITER", given["md_name"], target, [*_files(given["srcs"])], flags, {}, folders, scripts)


def _own_folder(patches: Patches, core: Any) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="aiter-", dir=journal.current()))
    for library in Path(core.get_user_jit_dir()).glob("*.so"):
        (folder / library.name).symlink_to(library.absolute())
    patches.set(core, "get_user_jit_dir", lambda: str(folder))
    if "AITER_JIT_DIR" in os.environ:
        sys.path.insert(0, str(folder))
        patches.on_undo(lambda: sys.path.remove(str(folder)))
    else:
        package = sys.modules[core.__package__]
        patches.set(package, "__path__", [str(folder), *package.__path__])
    return folder


def patch(patches: Patches, core: Any, active: Active) -> None:
    if active() is None or vars(core).get("AITER_REBUILD"):
        return
    for name in ("CK_3RDPARTY_DIR", "AITER_META_DIR", "AITER_ROOT_DIR", "bd_dir", "get_gfx", "_jit_compile"):
        require(core, name)
    folder = _own_folder(patches, core)

    def through_the_store(original: Any) -> Any:
        def build_module(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            is_loaded_here = given["is_python_module"] and not given["is_standalone"]
            if (server := active()) is None or not is_loaded_here:
                original(*args, **kwargs)
                return
            request, filename = _request(core, given), f"{given['md_name']}.so"

            def build(scratch: Path) -> Path:
                with Patches() as afresh:
                    afresh.set(core, "bd_dir", str(scratch))
                    afresh.set(core, "get_user_jit_dir", lambda: str(scratch))
                    afresh.set_variable("CU_NUM", str(this_gpu()[1]))
                    afresh.set_variable("GPU_ARCHS", request.target)
                    afresh.set_variable("MAX_JOBS", os.environ.get("MAX_JOBS"))  # which it sets
                    original(*args, **kwargs)
                return scratch / filename

            library = server.look_up(request, build, Path(core.bd_dir), filename)
            (link := folder / f"{filename}.{os.getpid()}").symlink_to(library)
            link.replace(link.with_name(filename))
            importlib.invalidate_caches()

        return build_module

    patches.wrap(core, "build_module", through_the_store, needs=_NEEDS)
