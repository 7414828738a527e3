"""A frame's key: its code, and the settings that are read only by a compile, and so have no guard."""

import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from torchext.frames.prints import Prints
from torchext.graphs import overlooked
from torchext.graphs.description import Description, is_foreign
from torchext.graphs.key import Place, in_the_code
from torchext.keys.key import EDITIONS, FRAME, Key
from torchext.keys.values import hash_of, part_text
from torchext.needs import private

_CONFIGS = {
    "_inductor.config": "",
    "_inductor.config_comms": "comms.",
    "_functorch.config": "functorch.",
    "_dynamo.config": "torch._dynamo.config.",
    "compiler.config": "torch.compiler.config.",
    "fx.experimental._config": "torch.fx.experimental._config.",
}
# Places, logs and limits. A frame that is stored was within its limits, and a look-up checks them again.
_HARMLESS = re.compile(
    r".*\.(base_dir|debug_dir_root|job_id|log_\w+|verbose|\w*(recompile|cache_size)_limit)"
)
_PASSES = ("pre_grad_custom_pass", "_pre_fusion_custom_pass", "_fuse_ddp_communication_passes")
_PASSES += tuple(f"{at}_custom_{side}_pass" for at in ("joint", "post_grad") for side in ("pre", "post"))  # type: ignore[assignment]


def make_key(
    code: types.CodeType, module: str, place: Place, config: Mapping[str, Any], more: Mapping[str, Any]
) -> Key:
    """`config` is what the backend changes in Inductor's. Raises `Opaque`."""
    prints, parts = Prints(place.device), dict(more)

    def digest(value: Any) -> str:
        if is_foreign(value):
            value = Description().describe(value)
        return hash_of(prints.outline(value.uuid() if hasattr(value, "uuid") else value))

    with private("_inductor.config").patch(config):
        for name, prefix in _CONFIGS.items():
            save = private(name).save_config_portable
            uncopied = {"readonly_values": True} if "readonly_values" in save.__kwdefaults__ else {}
            parts |= in_the_code(save(ignore_private_configs=False, **uncopied), prefix)
        parts |= {name: getattr(torch._inductor.config, name) for name in _PASSES}
        parts |= overlooked.switches()
    parts |= {f"the dtype of autocast on {kind}": torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")}
    parts["torch.utils.deterministic.fill_uninitialized_memory"] = (
        torch.utils.deterministic.fill_uninitialized_memory
    )
    parts["the default device"] = str(private("utils._device").CURRENT_DEVICE)
    parts |= {
        f"torch.nn.modules.module.{name}": [*hooks.values()]
        for name, hooks in vars(torch.nn.modules.module).items()
        if re.fullmatch(r"_global_(forward|backward)\w*_hooks", name)
    }
    parts |= _extensions()
    return place.key(
        FRAME,
        family=[module, getattr(code, "co_qualname", code.co_name)],
        model=f"{EDITIONS[FRAME]} {prints.of_code(code)}",
        options={
            name: part_text(value, digest) for name, value in parts.items() if not _HARMLESS.fullmatch(name)
        },
    )


def _extensions() -> dict[str, Any]:
    """Nobody has added to a module that is not imported, and a hit needs none of these."""
    found: dict[str, Any] = overlooked.inductors_extensions() | overlooked.decompositions(
        private("_decomp").decomposition_table
    )
    if module := sys.modules.get("torch._inductor.decomposition"):
        found |= overlooked.decompositions(module.decompositions)
    if module := sys.modules.get("torch._inductor.codegen.common"):
        found |= {f"the pass for {name}": each for name, each in module.custom_backend_passes.items() if each}
    return found
