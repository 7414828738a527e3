"""LoRA adapters and images, which a build's requests bring where the server's command allows them."""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from torchext.libraries.traffic import Options
from torchext.patching import Patches

_MOST_ADAPTERS, _MOST_IMAGES = 4, 3

ALLOWED: list[Options] = []


def add_adapters(parsed: Namespace) -> None:
    """In place of the command's own. vLLM pads each adapter to the largest rank, so any serves for all."""
    if getattr(parsed, "enable_lora", False):
        names = [f"torchext-{number}" for number in range(min(parsed.max_loras, _MOST_ADAPTERS))]
        parsed.lora_modules = [
            SimpleNamespace(name=name, path=name, base_model_name=None, is_3d_lora_weight=False)
            for name in names
        ]
        ALLOWED.extend({"adapter": name} for name in names)


def add_images(config: Any) -> None:
    if multimodal := config.model_config.multimodal_config:
        most = min(multimodal.get_limit_per_prompt("image"), _MOST_IMAGES)
        ALLOWED.extend({"images": count} for count in range(1, most + 1))


def load_no_adapters(patches: Patches, module: Any) -> None:
    def load(worker: Any, request: Any) -> Any:
        rank = worker.get_dummy_lora_warmup_rank(worker.lora_config.max_lora_rank)
        return worker._adapter_manager.create_dummy_lora(request.lora_int_id, rank, worker.embedding_modules)

    patches.set(module.WorkerLoRAManager, "_load_adapter", load)
