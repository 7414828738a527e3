"""SGLang's own JIT, whose `load_jit` asks its cache for a module before it runs ninja."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from torchext.builders import Active
from torchext.modules.request import Request
from torchext.patching import Patches, require
from torchext.store.entry import ANY


def _request(spec: Any, target: str, build_file: str, script: str) -> Request:
    texts = {unit.filename: unit.source for unit in spec.translation_units() if unit.source}
    for path in spec.sources:  # the generated files include these
        texts = {name: text.replace(path, os.path.basename(path)) for name, text in texts.items()}
    flags = {use: words.split() for use, words in re.findall(r"(?m)^(\w+flags) = (.*)", build_file)}
    return Request("SGLang", spec.module_name, target, spec.sources, flags, texts, scripts=[script])


def patch(patches: Patches, loader: Any, active: Active) -> None:
    cache, ninja, toolchain = loader.cache, loader.ninja, loader.toolchain
    require(cache, "build_key_dir", ["module_name", "build_key", "arch", "with_device"])
    require(ninja, "build", ["spec", "build_dir", "build_file"])
    for owner, name in ((cache, "cache_root"), (ninja, "generate"), (toolchain, "gpu_arch_name")):
        require(owner, name)

    def may_be_prebuilt(spec: Any) -> bool:
        if not ((server := active()) and torch.version.hip):
            return True
        where = {"arch": spec.compile_arch, "with_device": spec.has_device_code}
        folder = cache.build_key_dir(module_name=spec.module_name, build_key="", **where).parent
        return folder.is_dir() and not server.ignores(folder)

    def only_for_its_own_cache(compute: Any) -> Any:
        """That key asks each compiler for its version."""
        return lambda spec, **more: compute(spec, **more) if may_be_prebuilt(spec) else "torchext"

    def through_the_store(find: Any) -> Any:
        def find_prebuilt(*, spec: Any, scope: Path) -> Any:
            own = find(spec=spec, scope=scope)
            if own or not ((server := active()) and torch.version.hip):
                return own
            build_file, target = ninja.generate(spec), ANY
            if spec.has_device_code:  # for the processor alone, so that it serves any setting of xnack
                target = (target_id := toolchain.gpu_arch_name()).partition(":")[0]
                build_file = build_file.replace(target_id, target)
            return server.look_up(
                _request(spec, target, build_file, ninja.__file__),
                lambda scratch: ninja.build(spec=spec, build_dir=scratch, build_file=build_file),
                cache.cache_root(),
                f"{spec.module_name}.so",
            )

        return find_prebuilt

    patches.wrap(cache, "compute_build_key", only_for_its_own_cache, needs=["spec"])
    patches.wrap(loader, "_find_prebuilt", through_the_store, needs=["spec", "scope"])
