"""What the packs here were made from, so none of it may change: programs.py NAME ...

It prints what each program looked up or raised.
"""

import json
import os
import sys
from functools import partial

import torch
import torch._dynamo
import torch._inductor.config
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

torch._inductor.config.triton.autotune_pointwise = False  # keeps the packs small


def make_mlp():
    return nn.Sequential(nn.Linear(64, 128, bias=False), nn.GELU()), torch.randn(8, 64)


def make_convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.ReLU(), nn.Dropout(0.1)), torch.randn(2, 3, 8, 8)


@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at))


def make_own_kernel():
    def call(x):
        double[(x.numel() // 256,)](x, y := torch.empty_like(x), BLOCK=256)
        return y

    return call, [(torch.randn(rows, 256),) for rows in (2, 3)]


@torch.compiler.allow_in_graph
def hidden(x):
    return x * 3


def make_lowered():
    """Torch caches neither the function nor the checkpoint's policy."""
    model, x = make_mlp()
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model[1].forward = lambda y: checkpoint(hidden, y, use_reentrant=False, context_fn=keep)
    return model, x


def run(factory, train=False, autocast=False, mode=None):
    model, inputs = factory()
    if isinstance(model, nn.Module):
        model.cuda().train(train)
    compiled = torch.compile(model, backend="multiarch", mode=mode)
    for arguments in 3 * (inputs if isinstance(inputs, list) else [(inputs,)]):
        with torch.set_grad_enabled(train), torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            output = compiled(*(argument.cuda() for argument in arguments))
        if train:
            output.backward(torch.ones_like(output))
            model.zero_grad()


def timed_by_inductor():
    options = {"triton.autotune_pointwise": True}
    torch.compile(lambda x: x + 1, backend="multiarch", options=options)(torch.empty(512, device="cuda"))


def timed_by_triton():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 256)], key=[])(double)
    x = torch.empty(512, device="cuda")
    tuned[lambda meta: (512 // meta["BLOCK"],)](x, torch.empty_like(x))


def timed_padding():
    a, b = (torch.empty(shape, dtype=torch.float16, device="cuda") for shape in ((2048, 2047), (2047, 2048)))
    torch.compile(lambda a, b: (a @ b).relu())(a, b)


PROGRAMS = {
    "mlp": partial(run, make_mlp, mode="reduce-overhead"),
    "convolution": partial(run, make_convolution, train=True, autocast=True),
    "own_kernel": partial(run, make_own_kernel),
    "lowered": partial(run, make_lowered, train=True),
    **{each.__name__: each for each in (timed_by_inductor, timed_by_triton, timed_padding)},
}

if __name__ == "__main__":
    from support.node.libraries import stand_in_for_libraries
    from support.node.programs import outcome

    torch.cuda.set_device(int(os.environ.get("DEVICE", "0")))
    libraries = stand_in_for_libraries()
    print(json.dumps({name: outcome(name, lambda name: PROGRAMS[name]()) for name in sys.argv[1:]}))
