"""`torch.utils.cpp_extension.load` and `load_inline`, which both end in `_jit_compile`."""

import inspect
import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchext import files, needs
from torchext.builders import Active
from torchext.inductor import fleet
from torchext.modules.request import SEARCH_FLAG, Request
from torchext.needs import private
from torchext.patching import Patches
from torchext.store.entry import ANY

_NAMES_ITS_GPUS = re.compile(r"amdgpu-target|offload-arch")
_versions: dict[str, list[str]] = defaultdict(list)  # the requests that this process has made under a name


def _request(given: dict[str, Any]) -> Request:
    def from_the_build_directory(flag: re.Match[str]) -> str:
        return flag[0] if flag[1] == "-include" else flag[1] + os.path.join(home, flag[2])

    home = os.path.abspath(given["build_directory"])
    for name in [name for name in given if name.endswith("flags")]:  # it is built in another
        given[name] = [SEARCH_FLAG.sub(from_the_build_directory, flag) for flag in given[name] or ()]
    flags = {name: words for name, words in given.items() if name.endswith("flags")}
    folders = [*map(os.path.abspath, given["extra_include_paths"] or ())]
    flags["extra_include_paths"] = [len(folders)]
    flags["options"] = [name for name in ("with_cuda", "is_python_module", "is_standalone") if given[name]]
    # Where the GPUs are named, torch does not ask the device, and a program may count on that to fork later.
    if given["with_cuda"] and (archs := os.environ.get("PYTORCH_ROCM_ARCH")):
        flags["PYTORCH_ROCM_ARCH"] = [archs]
    follows_the_gpu = given["with_cuda"] and not (archs or _NAMES_ITS_GPUS.search(str(flags)))
    targets = {each.target for each in fleet.local_profiles()} if follows_the_gpu else set()
    flags["GPUs"] = sorted(targets) if len(targets) > 1 else []
    target = targets.pop() if len(targets) == 1 else ANY
    return Request("torch", given["name"], target, [*map(str, given["sources"])], flags, folders=folders)


def _versioned(request: Request) -> Request:
    """As torch does: Python cannot import two extensions of one name."""
    if request.prefix not in (earlier := _versions[request.name]):
        earlier.append(request.prefix)
    version = earlier.index(request.prefix)
    return replace(request, name=f"{request.name}_v{version}") if version else request


def _leave_a_copy(library: Path, folder: Path) -> None:
    """For a program that looks in the folder that it named. It is dated so that torch's ninja replaces it."""
    with suppress(OSError):
        with files.replacing(folder / library.name) as copy, library.open("rb") as file:
            shutil.copyfileobj(file, copy)
        shutil.copymode(library, folder / library.name)
        os.utime(folder / library.name, (1, 1))


def patch(patches: Patches, module: Any, active: Active) -> None:
    if not needs.EXTENSIONS.is_available():
        return
    load, versioner = module._import_module_from_library, type(module.JIT_EXTENSION_VERSIONER)

    def through_the_store(original: Any) -> Any:
        def jit_compile(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            if (server := active()) is None or not torch.version.hip:
                return original(*args, **kwargs)
            if given["with_cuda"] is None:
                given["with_cuda"] = any(map(module._is_cuda_file, given["sources"]))
            request, folder = _versioned(_request(given)), Path(given["build_directory"]).absolute()
            filename = request.name if given["is_standalone"] else f"{request.name}.so"
            if (folder / "build.ninja").exists() and not (server.is_rehearsal or server.knows(request)):
                return original(*args, **kwargs)  # the image may have prebuilt it, which ninja will tell

            def build(scratch: Path) -> Path:
                with Patches() as afresh:
                    afresh.set(module, "JIT_EXTENSION_VERSIONER", versioner())
                    afresh.set(module, "_import_module_from_library", lambda *_: None)
                    if given["with_cuda"]:  # or it would not read a header again
                        afresh.set(private("utils.hipify.hipify_python"), "HIPIFY_FINAL_RESULT", {})
                    if request.target != ANY:
                        afresh.set_variable("PYTORCH_ROCM_ARCH", request.target)
                    original(**given | {"name": request.name, "build_directory": str(scratch)})
                return scratch / filename

            library = server.look_up(request, build, folder, filename)
            if not folder.is_relative_to(
                os.environ.get("TORCH_EXTENSIONS_DIR") or module.get_default_build_root()
            ):
                _leave_a_copy(library, folder)
            if given["is_standalone"]:
                return module._get_exec_path(request.name, str(library.parent))
            return load(request.name, str(library.parent), given["is_python_module"])

        return jit_compile

    patches.wrap(module, "_jit_compile", through_the_store)
