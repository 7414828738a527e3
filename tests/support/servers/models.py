"""Tiny models, with a tokenizer of their own."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "dtype": "bfloat16",
}
KINDS = {
    "llama": ("LlamaConfig", "LlamaForCausalLM", {}),
    "experts": ("MixtralConfig", "MixtralForCausalLM", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


_MARKS = [
    f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")
]  # the last tokens
_CHAT = "{% for _ in messages[0].content %}<|vision_start|><|image_pad|><|vision_end|>{% endfor %}a"


def _seeing():
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [12, 10, 10],
        "mrope_interleaved": True,
    }
    vision = {
        "depth": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_heads": 2,
        "out_hidden_size": 256,
    }
    marks = ("vision_start", "vision_end", "image", "video")
    return transformers.Qwen3VLConfig(
        text_config={**_SIZES, "head_dim": 64, "rope_parameters": rope},
        vision_config={**vision, "deepstack_visual_indexes": [0], "num_position_embeddings": 64},
        architectures=["Qwen3VLForConditionalGeneration"],
        dtype="bfloat16",
        **{f"{name}_token_id": 508 + at for at, name in enumerate(marks)},
    )


def save_adapter(model, directory, rank=4):
    """For the attention of a model of KINDS, or of the one that is "seeing"."""
    layers = "model.language_model.layers" if (model / "chat_template.jinja").exists() else "model.layers"
    shapes = {"A": (rank, _SIZES["hidden_size"]), "B": (_SIZES["hidden_size"], rank)}
    weights = {
        f"base_model.model.{layers}.0.self_attn.q_proj.lora_{half}.weight": torch.ones(shape)
        for half, shape in shapes.items()
    }
    directory.mkdir()
    save_file(weights, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(
        json.dumps({"r": rank, "lora_alpha": 8, "target_modules": ["q_proj"]})
    )
    return directory


def save(kind, directory, weights=False):
    if kind == "seeing":
        config = _seeing()
    else:
        configuration, architecture, more = KINDS[kind]
        config = getattr(transformers, configuration)(**_SIZES, **more, architectures=[architecture])
    config.save_pretrained(directory)
    if weights:
        getattr(transformers, config.architectures[0])._from_config(config).save_pretrained(directory)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"a{letter}" for letter in letters)]
    if kind == "seeing":
        tokens[-len(_MARKS) :] = _MARKS
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    saved = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=letters[2])
    if kind == "seeing":
        saved.add_tokens(_MARKS, special_tokens=True)
        sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 384 * 384}}
        images, videos = (
            transformers.Qwen2VLImageProcessor(**sizes),
            transformers.Qwen3VLVideoProcessor(**sizes),
        )
        saved = transformers.Qwen3VLProcessor(images, saved, videos, chat_template=_CHAT)
    saved.save_pretrained(directory)
    return directory
