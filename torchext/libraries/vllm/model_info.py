"""What vLLM finds out about a model's class, in a new process that imports all of vLLM, comes from the store.

vLLM's own cache of this checks only the class's file. The answer also rests on its bases, and some models
have a class for each platform. So an entry is JSON that lists what that process imported: vLLM's `files`, and
the other `distributions`. Its key ends in a digest of their contents and versions.
"""

import importlib.metadata
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import import_module
from inspect import getattr_static
from pathlib import Path
from typing import Any

from torchext.files import names_in
from torchext.hooks import triton_hook
from torchext.keys.values import hash_of
from torchext.libraries.vllm.variables import variables_of
from torchext.lookup.role import Role
from torchext.modules.digests import digest_of
from torchext.patching import MissingHookPoint, Patches, probing, require
from torchext.processes import send
from torchext.store import Store
from torchext.store.entry import HELPERS

_PLUGINS = ("vllm.general_plugins", "vllm.platform_plugins")  # those that such a process loads


def serve(patches: Patches, role: Role) -> None:
    """Once `vllm.model_executor.models.registry` has been imported. Misses are not counted."""
    registry = sys.modules["vllm.model_executor.models.registry"]

    def through_the_store(inspect: Any) -> Any:
        def inspect_model_cls(model: Any) -> Any:
            if not ((server := triton_hook.active()) and (prefix := _prefix(model))):
                return inspect(model)
            name, info = _find(server.store, prefix, registry) or _ask(
                partial(inspect, model), server.store if role.stores else None, prefix, registry
            )
            if name and role is Role.BUILD:
                from torchext.rehearsal import messages

                send(messages.Decision(HELPERS, name))
            return info

        return inspect_model_cls

    with suppress(MissingHookPoint):
        require(registry, "_ModelInfo")
        require(registry, "_run_in_subprocess", ["fn"])
        patches.wrap(require(registry, "_LazyRegisteredModel"), "inspect_model_cls", through_the_store)


def _prefix(model: Any) -> str | None:
    """None where the answer may rest on anything: for another package's class, and under its plugin."""
    with suppress(MissingHookPoint), probing():
        envs, platform = import_module("vllm.envs"), import_module("vllm.platforms").current_platform
        modules = [model.module_name] + [
            each.module
            for group in _PLUGINS
            for each in importlib.metadata.entry_points(group=group)
            if envs.VLLM_PLUGINS is None or each.name in envs.VLLM_PLUGINS
        ]
        if platform.is_rocm() and {name.partition(".")[0] for name in modules} <= {"vllm", "torchext"}:
            # To ask torch would initialise the GPU, which that process is there to avoid.
            target = import_module("vllm.platforms.rocm")._GCN_ARCH.partition(":")[0]
            variables = {name: repr(value) for name, value in variables_of(envs).items()}
            return hash_of([model.module_name, model.class_name, target, variables])[:32]
    return None


def _find(store: Store, prefix: str, registry: Any) -> tuple[str, Any] | None:
    for name in store.keys(HELPERS, prefix):
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            if name == _name(prefix, entry := json.loads(store.get(HELPERS, name) or b"")):
                return name, _info(entry, registry)
    return None


def _ask(
    inspect: Callable[[], Any], store: Store | None, prefix: str, registry: Any
) -> tuple[str | None, Any]:
    """An answer from vLLM's own cache may be stale, and is not stored."""
    imported: dict[str, list[str]] = {}

    def listing_imports(run: Any) -> Any:
        def call(fn: Any) -> Any:
            result, found = run(lambda: (fn(), _imported()))
            imported.update(found)
            return result

        return call

    with Patches() as patches:
        patches.wrap(registry, "_run_in_subprocess", listing_imports)
        info = inspect()
    if store and imported:
        with suppress(ValueError, TypeError):  # a file outside vLLM's folder, or a field that JSON lacks
            data = json.dumps({"info": asdict(info), **_dependencies(**imported)}, sort_keys=True).encode()
            if _info(entry := json.loads(data), registry) == info:
                store.cache.put(HELPERS, name := _name(prefix, entry), data)
                return name, info
    return None, info


def _imported() -> dict[str, list[str]]:
    """The packages, and vLLM's files. Asking a lazy module for an attribute would import more."""
    packages = {name: name.partition(".")[0] for name in [*sys.modules]}
    own = (sys.modules[name] for name, package in packages.items() if package == "vllm")
    files = {str(getattr_static(module, "__file__", "")) for module in own}
    return {"packages": [*{*packages.values()} - {"torchext"}], "files": [*files]}


def _dependencies(packages: list[str], files: list[str]) -> dict[str, list[str]]:
    owners = importlib.metadata.packages_distributions()
    return {
        "files": sorted(str(Path(file).relative_to(_home())) for file in files if file.endswith(".py")),
        "distributions": sorted({_plain(each) for package in packages for each in owners.get(package, ())}),
    }


def _name(prefix: str, entry: dict[str, Any]) -> str:
    # A folder's name has the version, and reading each distribution's metadata takes long.
    folders = (name for path in reversed(sys.path) for name in names_in(path) if name.endswith("-info"))
    installed, home = {_plain(name.partition("-")[0]): name for name in folders}, _home()
    files = {file: digest_of(f"{home}/{file}") for file in entry["files"]}
    return prefix + hash_of([files, {name: installed.get(name) for name in entry["distributions"]}])[:32]


def _info(entry: dict[str, Any], registry: Any) -> Any:
    fields = entry["info"].items()
    return registry._ModelInfo(**{name: tuple(it) if isinstance(it, list) else it for name, it in fields})


def _home() -> str:
    return str(sys.modules["vllm"].__path__[0])


def _plain(distribution: str) -> str:
    return re.sub(r"[-_.]+", "_", distribution).lower()
