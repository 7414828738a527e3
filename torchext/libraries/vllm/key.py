"""The key of one of vLLM's compiled models: vLLM's own, less what changes no code, and in named parts.

Whatever is not known to be harmless stays in it, so a setting that a later vLLM adds is a miss.
"""

import importlib.metadata
import json
import re
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.config.utils import normalize_value

from torchext.graphs.key import Place, in_the_code
from torchext.keys.key import VLLM, Key
from torchext.keys.values import part_text, plain_text
from torchext.libraries.vllm.variables import variables_of
from torchext.redaction import redact_variable

# Where the model lies, and the defaults of requests. Its configuration stands for it.
_HARMLESS_FIELDS = re.compile(
    r"model|model_weights|(code_)?revision|(override_)?generation_config|max_logprobs|.*timeout_seconds"
)


class _View:
    """Shows one of vLLM's configs to its own `compute_hash`, and notes the fields that this reads."""

    def __init__(self, config: Any, prefix: str, read: dict[str, Any]) -> None:
        self._config, self._prefix, self._read = config, prefix, read

    def compute_hash(self) -> Any:
        return type(self._config).compute_hash(self)

    def __getattr__(self, name: str) -> Any:
        value, is_root = getattr(self._config, name), isinstance(self._config, VllmConfig)
        if hasattr(value, "compute_hash") and (is_root or isinstance(value, ModelConfig)):
            return _View(value, f"{self._prefix}{name}.", self._read)
        if _HARMLESS_FIELDS.fullmatch(name):
            return None
        if hasattr(value, "to_json_string"):  # transformers' configuration
            value = json.loads(value.to_json_string(), object_hook=lambda part: part | {"_name_or_path": ""})
            self._read |= {f"{self._prefix}{name}.{field}": each for field, each in value.items()}
        elif not (name.startswith("__") or callable(value)):
            self._read[self._prefix + name] = value
        return value


def make_key(model: Any, place: Place) -> Key:
    config, parts = model.vllm_config, dict[str, Any]()
    digest = _View(config, "", parts).compute_hash()
    parts |= variables_of(envs)
    parts |= in_the_code(torch._inductor.config.save_config_portable(), "torch._inductor.config.")
    parts |= in_the_code(torch._functorch.config.save_config_portable(), "functorch.")
    parts |= {
        "vLLM": vllm.__version__,
        "AITER": next((each.version for each in importlib.metadata.distributions(name="amd-aiter")), None),
        "the rank": config.parallel_config.rank,
        "the data-parallel rank": config.parallel_config.data_parallel_index,
        "the device": place.device,
    }
    forward = model.forward
    return place.key(
        VLLM,
        family=[type(model).__module__, forward.__qualname__, getattr(model, "_compile_tag", "")],
        model=digest,
        options={name: _text(name, value) for name, value in parts.items()},
    )


def _text(name: str, value: Any) -> str:
    """A secret is shown as its digest."""
    try:
        text = plain_text(value) or repr(normalize_value(value))
    except TypeError:  # so vLLM has only asked whether there is one
        text = type(value).__qualname__
    is_secret = isinstance(value, str) and redact_variable(name, text) != text
    return part_text(text, spell=lambda _: None if is_secret else text)
