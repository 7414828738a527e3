"""Builds a transformers model from its config alone: no weights are downloaded or allocated."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from torchext.errors import UnsupportedError, UsageError, did_you_mean
from torchext.gpu.state import VirtualGpu
from torchext.workloads.hf_inputs import example_inputs
from torchext.workloads.model import Inputs, Model
from torchext.workloads.options import listed
from torchext.workloads.placement import place_model
from torchext.workloads.source import ModelSource

_STEPS = 3  # the prefill, the first decode step, and one more to meet any recompile


def load_hub_model(source: ModelSource) -> Model:
    try:
        return _load(source)
    except ImportError as error:
        message = f"{source.label} needs a package that is not installed"
        raise UnsupportedError(message, evidence=_first_lines(error)) from None


def _first_lines(error: Exception) -> list[str]:
    return [line[:300] for line in str(error).splitlines() if line.strip()][:2]


def _load(source: ModelSource) -> Model:
    options = source.options
    config = _read_config(source)
    stored = getattr(config, "dtype", None) or torch.float32
    dtype = getattr(torch, options.dtype) if options.dtype else torch.float32 if options.autocast else stored
    model_class = _model_class(source, config)
    with torch.device("meta"):
        model = _instantiate(source, model_class, config, dtype)
    place_model(model, None)
    if getattr(config, "quantization_config", None):
        VirtualGpu.current.note("the config asks for quantization; the model was traced without it")
    if options.decode and not model.can_generate():
        raise UsageError(f"{type(model).__name__} cannot decode", hint="choose another with --model-class")
    batches = listed(options.batch_sizes) or [1]
    lengths: list[int | None] = [*listed(options.seq_lens)] or [None]

    def inputs(sizes: Iterable[tuple[int, int | None]]) -> Iterator[Inputs]:
        return (((), example_inputs(model, *size, options)) for size in dict.fromkeys(sizes))

    def in_ranges() -> Iterator[Inputs]:
        """Each range in full, beside the other's ends. Downwards, so that kernels suit large sizes."""
        all_batches, all_lengths = (sizes[::-1] for sizes in options.ranges)
        return inputs(
            [
                *itertools.product([*batches, *all_batches[-2:]], all_lengths),
                *itertools.product(all_batches, [*lengths, *all_lengths[:2], *all_lengths[-2:]]),
            ]
        )

    driver = functools.partial(_generate, model, options.decode) if options.decode else None
    return Model(
        model,
        list(inputs(itertools.product(batches, lengths))),
        None,
        driver,
        in_ranges if any(options.ranges) else None,
    )


def _read_config(source: ModelSource) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(
            source.location, trust_remote_code=source.options.trust_remote_code
        )
    except ImportError:
        raise
    except Exception as error:  # the hub client, JSON and each config's validation have their own kinds
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{source.label} brings its own code", hint="read it, then pass --trust-remote-code to run it"
            ) from None
        raise UsageError(f"cannot read the config of {source.label}", evidence=_first_lines(error)) from None


def _model_class(source: ModelSource, config: Any) -> Any:
    """The class that was asked for, or else the one that the checkpoint was saved from."""
    if name := source.options.model_class:
        if not isinstance(found := getattr(transformers, name, None), type):
            raise UsageError(f"transformers has no class {name}", hint=did_you_mean(name, dir(transformers)))
        return found
    saved = (config.architectures or [""])[0]
    if source.options.trust_remote_code:
        for auto, reference in (getattr(config, "auto_map", None) or {}).items():
            if auto.startswith("AutoModel") and str(reference).endswith(f".{saved}"):
                return getattr(transformers, auto)
    generates = source.options.decode and not config.is_encoder_decoder
    fallback = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    return getattr(transformers, saved, fallback)


def _instantiate(source: ModelSource, model_class: Any, config: Any, dtype: Any) -> Any:
    if not hasattr(model_class, "from_config"):  # which only the Auto classes have
        return model_class._from_config(config, dtype=dtype)
    try:
        return model_class.from_config(
            config, dtype=dtype, trust_remote_code=source.options.trust_remote_code
        )
    except ValueError as error:
        raise UsageError(
            f"{model_class.__name__} cannot be made from the config of {source.label}",
            evidence=str(error).splitlines()[:1],
            hint="choose another class with --model-class",
        ) from None


class _Enough(Exception):
    pass


def _generate(model: Any, cache_length: int, compiled: Any, inputs: Inputs) -> None:
    """Let `generate` make the calls, so that they have the arguments that they have on a node."""
    gpu = VirtualGpu.current
    steps = itertools.count()
    notes = list(gpu.notes)

    def step(*args: Any, **kwargs: Any) -> Any:
        # What generate itself reads, such as whether to stop, shapes no graph.
        gpu.notes[:] = notes
        if next(steps) == _STEPS:
            raise _Enough
        model._compiled_call_impl = None
        try:
            return compiled(*args, **kwargs)
        finally:
            model._compiled_call_impl = step
            notes[:] = gpu.notes

    model._compiled_call_impl = step
    try:
        model.generate(
            **inputs[1],
            cache_implementation="static",
            max_cache_len=cache_length,
            max_new_tokens=2,
            disable_compile=True,
        )
    except _Enough:
        pass
    finally:
        model._compiled_call_impl = None
        gpu.notes[:] = notes
