"""`torch.utils.cpp_extension.load` and `load_inline`, which both end in `_jit_compile`."""

import inspect
import os
import re
import shlex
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
from torchext.targets import TARGETS

_NAMED_GPUS = re.compile(r"(?:amdgpu-target|offload-arch)=(\S+)")
_versions: dict[str, list[str]] = defaultdict(list)  # the requests that this process has made under a name


def _anchored(flags: list[str] | None, home: str) -> list[str]:
    """A relative path starts in torch's build directory, and the module is built in another."""

    def anchor(flag: re.Match[str]) -> str:
        is_relative = flag[1] != "-include" and re.match(r"[\w.]", flag[2])
        return flag[1] + shlex.quote(os.path.join(home, flag[2])) if is_relative else flag[0]

    anchored = SEARCH_FLAG.sub(anchor, text := " ".join(flags or ()))
    return [*(flags or ())] if anchored == text else [anchored]


def _gpus(flags: list[str]) -> list[str]:
    """Where they are named, torch does not ask the device, and a program may count on that to fork later."""
    named = _NAMED_GPUS.findall(" ".join(flags)) or re.findall(r"[^; ]+", os.getenv("PYTORCH_ROCM_ARCH", ""))
    asked = fleet.local_profiles() if not named or "native" in named else ()
    return sorted({*named, *(each.target for each in asked)} - {"native"})


def _request(given: dict[str, Any], gpus: list[str]) -> Request:
    flags = {name: words for name, words in given.items() if name.endswith("flags")}
    folders = [*map(os.path.abspath, given["extra_include_paths"] or ())]
    options = [name for name in ("with_cuda", "is_python_module", "is_standalone") if given[name]]
    flags |= {"GPUs": gpus, "options": [*options, f"extra_include_paths={len(folders)}"]}
    target = processor if len(gpus) == 1 and (processor := gpus[0].partition(":")[0]) in TARGETS else ANY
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
            folder = Path(given["build_directory"]).absolute()
            given |= {name: _anchored(given[name], str(folder)) for name in given if name.endswith("flags")}
            gpus = _gpus(given["extra_cflags"] + given["extra_cuda_cflags"]) if given["with_cuda"] else []
            request = _versioned(_request(given, gpus))
            filename = request.name if given["is_standalone"] else f"{request.name}.so"
            if (folder / "build.ninja").exists() and not (server.is_rehearsal or server.knows(request)):
                return original(*args, **kwargs)  # the image may have prebuilt it, which ninja will tell

            def build(scratch: Path) -> Path:
                with Patches() as afresh:
                    afresh.set(module, "JIT_EXTENSION_VERSIONER", versioner())
                    afresh.set(module, "_import_module_from_library", lambda *_: None)
                    if given["with_cuda"]:  # or it would not read a header again
                        afresh.set(private("utils.hipify.hipify_python"), "HIPIFY_FINAL_RESULT", {})
                    afresh.set_variable("PYTORCH_ROCM_ARCH", ";".join(gpus) or None)
                    named = " ".join(f"--offload-arch={gpu}" for gpu in gpus)  # a build has no GPU to ask
                    flags = [
                        flag.replace("--offload-arch=native", named) for flag in given["extra_cuda_cflags"]
                    ]
                    original(
                        **given
                        | {"extra_cuda_cflags": flags, "name": request.name, "build_directory": str(scratch)}
                    )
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
