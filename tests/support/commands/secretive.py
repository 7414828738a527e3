"""Uses the strings in the JSON file that PLANTED names in many ways. DEVICE says where."""

import dataclasses
import enum
import json
import logging
import os
import re
import types
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import nn

DEVICE = os.environ.get("DEVICE", "cuda")
PLANTED = json.loads(Path(os.environ["PLANTED"]).read_text())


@torch.library.custom_op("secretive::tagged", mutates_args=())
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x * len(tag)


tagged.register_fake(lambda x, tag: torch.empty_like(x))


@torch.compiler.assume_constant_result
def length(text):
    return len(text)


@torch.compiler.allow_in_graph
def unseen(x):
    return tagged(x, os.environ["TRACKER_KEY"].swapcase())


@triton.jit
def scaled(x, KIND: tl.constexpr):
    return x * 2 if KIND == "twice" else x


@triton.jit
def kernel(pointer, KIND: tl.constexpr):
    tl.store(pointer, scaled(tl.load(pointer), KIND))


@dataclasses.dataclass
class Config:
    token: str
    headers: dict
    scopes: frozenset
    pattern: re.Pattern
    kind: enum.Enum


class Experts(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.experts, self.chosen = nn.ModuleDict({name: nn.Linear(4, 4)}), name

    def forward(self, x):
        return self.experts[self.chosen](x).sin()


def of_variables(x, name):
    return x * bool(os.environ.get("TRACKER_KEY")) + len(os.getenv("TRACKER_KEY")) + (name in os.environ)


def of_arguments(x, text, data, texts):
    return x * len(text.upper()) + data.startswith(b"x") + length(texts[0]) + (texts[1] == "none"), text


def of_a_config(x, config):
    numbers = [len(config.token), len(config.headers), config.token in config.scopes, len(config.kind.value)]
    numbers += [len(value) for value in config.headers.values()]
    return x * sum(numbers) + (config.pattern.match("a") is None) + hasattr(config, config.token)


def of_a_batch(x, batch, absent):
    total = sum(value.sum() for value in batch.values() if isinstance(value, torch.Tensor))
    return x * total + len(batch["text"][0]) + (absent in batch), dict(batch)


def by_a_derived_key(x, table, text):
    return x + table.get(text[1:], 0)


def of_attributes(x, holder, name):
    return x * getattr(holder, name) + len(vars(holder))


def across_a_break(x, text):
    with torch.profiler.record_function(text), torch.fx.traceback.annotate({"note": text, text: 1}):
        x = x.sin()
    torch._dynamo.graph_break()
    return x * len(text)


def derived(x, text):
    return x.cos(), f"<{text}>", text.upper(), text[2:], text.encode(), {text[::-1]: 1}


def derived_across_a_break(x, text):
    x, label = x.tan(), "run " + text
    torch._dynamo.graph_break()
    return x * len(label)


def asserting(x, text):
    torch._assert_async(x.sum() > -1e9, text)
    torch._check(x.shape[0] > 0, lambda: "empty")
    return x + 1


def of_a_logger(x, logger):
    return x * 3 if isinstance(logger, logging.Logger) else x


def to_an_operator(x, text):
    return tagged(x, text[1:])


def to_an_unseen_operator(x):
    return unseen(x) + 2


def to_a_kernel(x, text):
    kernel[(1,)](y := x + 1, text)
    return y


def calls(planted):
    """Each function, with what it takes after a tensor."""
    take, ones = iter(planted).__next__, torch.ones(4, device=DEVICE)
    os.environ["TRACKER_KEY"] = take()
    kind = enum.Enum("Kind", {"ONLY": take()}, module=__name__).ONLY
    config = Config(take(), {take(): take()}, frozenset([take()]), re.compile(take()), kind)
    yield of_variables, take()
    yield of_arguments, take(), take().encode(), [take(), take()]
    yield of_a_config, config
    yield of_a_batch, {take(): ones, "text": [take()]}, take()
    yield of_attributes, types.SimpleNamespace(**{(name := take()): ones, take(): 1}), name
    yield across_a_break, take()
    yield by_a_derived_key, {}, take()
    yield derived, take()
    yield derived_across_a_break, take()
    yield asserting, take()
    yield of_a_logger, logging.getLogger(take())
    yield to_an_operator, take()
    yield (to_an_unseen_operator,)
    torch.manual_seed(0)
    yield (Experts(take()).to(DEVICE),)
    if DEVICE == "cuda":
        yield to_a_kernel, take()
        kernel[(1,)](ones, take())


if __name__ == "__main__":
    torch.compiler.config.cache_key_tag = PLANTED.pop()
    for function, *arguments in calls(PLANTED):
        result = torch.compile(function)(torch.ones(4, device=DEVICE), *arguments)
        if isinstance(function, nn.Module):
            result.backward(torch.empty_like(result))
