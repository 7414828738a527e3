"""Factories for `torchext build`, and an ordinary program that runs them: programs.py NAME[:FLAG...] ...

The flags are train, autocast, overhead, ck, inductor, own, and the name of a feature in `needs` that this
torch is to lack. DEVICE picks the GPU. For each program it prints what was looked up, warned of or raised.
"""

import json
import logging
import os
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
import torch._inductor.utils
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support.node.libraries import stand_in_for_libraries


def mlp():
    return nn.Sequential(nn.Linear(64, 128, bias=False), nn.GELU()), torch.randn(8, 64)


def convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.ReLU(), nn.Dropout(0.1)), torch.randn(2, 3, 8, 8)


@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at))


def doubled(x):
    y = torch.empty_like(x)
    double[(x.numel() // 256,)](x, y, BLOCK=256)
    return y


def inference():
    """Two shapes, a user's kernel inside a graph and outside one, attention, a constant and a reduction."""

    def call(x, wide):
        y = F.scaled_dot_product_attention(doubled(x), x, x) * torch.tensor([0.5], device=x.device)
        y = torch.compiler.disable(doubled)(y)
        return y.sin(), wide.var(1)

    wide = torch.empty(4096, 4096, dtype=torch.float16)
    return call, [(torch.randn(rows, 2, 16, 64, dtype=torch.float16), wide) for rows in (2, 3)]


@torch.compiler.allow_in_graph
def hidden(x):
    return x.sin() * torch.tensor([0.5] * 128, device=x.device)


def lowered():
    """Torch caches neither the function nor the checkpoint's policy."""
    model, x = mlp()
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model[1].forward = lambda y: checkpoint(hidden, y, use_reentrant=False, context_fn=keep)
    return model, x


def kernels_alone():
    return torch.compiler.disable(doubled), torch.randn(512, dtype=torch.bfloat16)


def side_stream():
    def call(x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin()
        torch.cuda.current_stream().wait_stream(side)
        return y * x

    return call, torch.randn(8, 8)


def serve(name, *flags):
    model, inputs = globals()[name]()
    train = "train" in flags
    if isinstance(model, nn.Module):
        model.cuda().train(train)
    if "ck" in flags:  # the CUDA wheel cannot be set to it
        torch._C._get_rocm_fa_preferred_backend = lambda: torch._C._ROCmFABackend.Ck
    backend = "inductor" if "inductor" in flags else "multiarch"
    backend = torch._dynamo.lookup_backend("inductor") if "own" in flags else backend  # gets kernels alone
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead" if "overhead" in flags else None)
    for arguments in 3 * (inputs if isinstance(inputs, list) else [(inputs,)]):
        autocast = torch.autocast("cuda", torch.bfloat16) if "autocast" in flags else nullcontext()
        with torch.set_grad_enabled(train), autocast:
            output = compiled(*(argument.cuda() for argument in arguments))
        if train:
            output.backward(torch.ones_like(output))
            model.zero_grad()
    torch.cuda.synchronize()


@contextmanager
def lacking(feature):
    import torchext
    from torchext import needs

    feature = vars(getattr(needs, feature))
    with mock.patch.dict(feature, names=f"{feature['names']}\ntorch: renamed"), torchext.enable(strict=False):
        yield


def outcome(program, serve=serve):
    import torchext

    torch.compiler.reset()
    torch._inductor.utils.clear_caches()  # or a kernel that is loaded already is not looked up
    before, warnings, flags = torchext.stats(), [], program.split(":")
    logging.getLogger("torchext").filters = [lambda record: warnings.append(record.getMessage())]
    try:
        with lacking(flags[-1]) if flags[-1].isupper() else nullcontext():
            serve(*flags)
    except (Exception, torchext.StrictMiss) as error:
        raised = f"{type(error).__name__}: {error}"
    else:
        raised = None
    after = torchext.stats()
    misses = [str(miss) for miss in after.details if miss not in before.details]
    counts = {"graphs": after.graph_hits - before.graph_hits, "kernels": after.hits - before.hits}
    return {**counts, "misses": misses, "warnings": warnings, "raised": raised}


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ.get("DEVICE", "0")))
    libraries = stand_in_for_libraries()
    print(json.dumps({program: outcome(program) for program in sys.argv[1:]}))
