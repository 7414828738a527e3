"""The inputs that a model's tokenizer or processor would make, worked out from its config."""

import inspect
from typing import Any

import torch

from torchext.errors import UsageError
from torchext.workloads.options import DEFAULT_TOKENS, SourceOptions

_SAMPLES = 16_000  # a second of audio
_IMAGE_SIZE = 224
_PER_SEQUENCE = ("SequenceClassification", "ImageClassification", "AudioClassification")
_PER_TOKEN = ("LM", "LMHeadModel", "ConditionalGeneration", "TokenClassification", "EncoderDecoderModel")


def example_inputs(model: Any, batch: int, length: int | None, options: SourceOptions) -> dict[str, Any]:
    """`length` counts tokens, or the samples of raw audio."""
    config = model.config
    parameters = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    makers = {"input_ids": _text, "pixel_values": _image, "input_features": _spectrum, "input_values": _audio}
    if main not in makers:
        raise UsageError(f"cannot make up {main} for {type(model).__name__}", hint="write a factory for it")
    inputs = makers[main](model, batch, length)
    if hasattr(config, "vision_config") and hasattr(model, "logit_scale"):  # CLIP and its kin need both
        inputs |= _image(model, batch, length)
    if config.is_encoder_decoder and "decoder_input_ids" in parameters and not options.decode:
        inputs["labels" if options.train else "decoder_input_ids"] = _integers(batch, _tokens(config, length))
    elif options.train and "labels" in parameters:
        inputs |= _labels(model, batch, inputs[main])
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _integers(*shape: int) -> Any:
    return torch.ones(shape, dtype=torch.int64, device="cuda")


def _floats(model: Any, *shape: int) -> Any:
    return torch.empty(shape, dtype=model.dtype, device="cuda")


def _tokens(config: Any, length: int | None) -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    return length or min(DEFAULT_TOKENS, limit if limit and limit > 0 else DEFAULT_TOKENS)


def _text(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    names = ["input_ids", "attention_mask"]
    if getattr(model.config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    return {name: _integers(batch, _tokens(model.config, length)) for name in names}


def _image(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    config = model.config
    if shape := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):  # a timm model
        return {"pixel_values": _floats(model, batch, *shape)}
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if getattr(config, "num_frames", None) else []
    return {"pixel_values": _floats(model, batch, *frames, getattr(config, "num_channels", 3), height, width)}


def _spectrum(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    config = model.config
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper takes a fixed window, which its convolutions halve.
        return {"input_features": _floats(model, batch, config.num_mel_bins, 2 * config.max_source_positions)}
    for name in ("input_feat_per_channel", "feature_projection_input_dim"):
        if hasattr(config, name):
            return {"input_features": _floats(model, batch, length or DEFAULT_TOKENS, getattr(config, name))}
    raise UsageError(
        f"cannot make up input_features for {type(model).__name__}", hint="write a factory for it"
    )


def _audio(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    config = model.config
    if hasattr(config, "num_mel_bins"):
        return {"input_values": _floats(model, batch, config.max_length, config.num_mel_bins)}
    return {"input_values": _floats(model, batch, length or _SAMPLES)}


def _labels(model: Any, batch: int, main: Any) -> dict[str, Any]:
    """Without labels a model returns no loss, and the backward pass starts from its outputs."""
    name = type(model).__name__
    if any(task in name for task in _PER_SEQUENCE):
        return {"labels": _integers(batch)}
    return {"labels": _integers(*main.shape[:2])} if name.endswith(_PER_TOKEN) else {}
