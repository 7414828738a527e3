"""families.py STORE build|node TYPE ...: stores the frames of tiny models, or changes and loads them.

A node tries each change that it can think of, and looks the frame up wherever eager's result is another.
"""

import contextlib
import copy
import functools
import inspect
import json
import sys
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from support.frames import LITE, is_close, serving
from torchext import StrictMiss
from torchext.lookup.role import Role
from torchext.store import Store

SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "moe_intermediate_size"), 32),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "image_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    "head_dim": 16,
    "d_kv": 16,
    "rotary_dim": 8,
    "vocab_size": 64,
    "pad_token_id": 0,
}


def make(kind):
    config = transformers.AutoConfig.for_model(kind)
    for name, value in SMALL.items():
        with contextlib.suppress(AttributeError):
            if hasattr(config, name):
                setattr(config, name, value)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    tokens = torch.randint(1, 64, (2, 8))
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(2, 3, 32, 32)}
    return model, {
        "input_ids": tokens,
        **({"decoder_input_ids": tokens} if config.is_encoder_decoder else {}),
    }


def results(function, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        found = function(**inputs)
    return [
        each
        for each in tree_leaves(dict(found) if isinstance(found, dict) else found)
        if torch.is_tensor(each)
    ]


def doubled(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return tree_map_only(
            torch.Tensor, lambda x: x * 2 if x.is_floating_point() else x, function(*args, **kwargs)
        )

    return call


def changes(model):
    """Each is a name and a context manager."""
    owners = {type(each).__name__: each for each in (*model.modules(), model.config)}
    for name, owner in owners.items():
        for attribute, value in [*vars(owner).items()]:
            if (
                type(value) in (bool, int, float, type(None)) and "output_" not in attribute
            ):  # it leaves hooks
                for other in (
                    [True, 2] if value is None else [not value if type(value) is bool else value + 1]
                ):
                    yield f"{name}.{attribute} = {other}", mock.patch.dict(vars(owner), {attribute: other})
            elif inspect.isroutine(value):
                yield f"{name}'s own {attribute}", mock.patch.dict(vars(owner), {attribute: doubled(value)})
        if isinstance(owner, torch.nn.Module):
            yield f"a hook of {name}", owner.register_forward_hook(doubled(lambda _, __, result: result))
            yield f"a hook before {name}", owner.register_forward_pre_hook(doubled(lambda _, args: args))
            yield f"a forward of one {name}", mock.patch.dict(vars(owner), forward=doubled(owner.forward))
    classes = {base: None for each in owners.values() for base in type(each).__mro__[:-1]}
    entered = (
        "transformers.models.",
        "transformers.masking",
        "transformers.integrations.sdpa",
        "torch.nn.functional",
    )
    modules = [
        module for name, module in [*sys.modules.items()] if name.startswith(entered) and "auto" not in name
    ]
    for home in (
        *classes,
        *(each for each in modules if "models." not in each.__name__ or each.__name__ == model.__module__),
    ):
        for name, value in [*vars(home).items()]:
            if inspect.isfunction(value) or (inspect.isbuiltin(value) and not isinstance(home, type)):
                yield f"{home.__name__}.{name}", mock.patch.object(home, name, doubled(value))
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    yield "a local attention", mock.patch.dict(registry._local_mapping, sdpa=doubled(registry["sdpa"]))
    yield "a global attention", mock.patch.dict(registry._global_mapping, sdpa=doubled(registry["sdpa"]))


def load(store, model, inputs):
    found = None
    with serving(store, Role.NODE, traces=False) as seen, contextlib.suppress(StrictMiss):
        found = results(torch.compile(model, backend=seen.backend, options=LITE), inputs)
    return found, seen.why


def build(store, model, inputs):
    with serving(store, Role.BUILD) as seen:
        results(torch.compile(model, backend=seen.backend, options=LITE), inputs)
    return {"traced": seen.traced}


def node(store, model, inputs):
    plain, (first, why) = results(copy.deepcopy(model), inputs), load(store, model, inputs)
    if first is None:
        return {"missed": why}
    wrong, tried = [] if is_close(first, plain) else ["no change"], 0
    for name, change in changes(model):
        found = expected = None
        with change, mock.patch.dict(vars(model)):
            with contextlib.suppress(Exception):  # a change that makes no sense
                expected = results(model, inputs)
            if expected and not is_close(expected, plain):
                found, _ = load(store, model, inputs)
                tried += 1
            if found and not is_close(found, expected):  # some models take another path under Dynamo
                torch.compiler.reset()
                expected = results(torch.compile(model, backend="eager"), inputs)
        wrong += [] if found is None or is_close(found, expected) else [name]
    # A change that outlasted its turn would make all later ones miss.
    return {"tried": tried, "wrong": wrong, "missed": load(store, model, inputs)[1]}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for kind in sys.argv[3:]:
        print(
            json.dumps([kind, globals()[sys.argv[2]](Store.open([], sys.argv[1]), *make(kind))]), flush=True
        )
