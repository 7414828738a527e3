"""Runs the named programs on the GPU that DEVICE gives, with plain `torch.compile`."""

import os
import random
import sys

import torch
import triton
import triton.language as tl
from torch import nn


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).sin()) * torch.ones(1, device=x.device)


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x)


class Chain(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x


def train(model, *batches, width=64):
    for rows in batches or (8, 8):
        (output := model(torch.empty(rows, width, device="cuda"))).backward(torch.empty_like(output))
        model.zero_grad()


def breaks():
    train(torch.compile(Broken(Block(), Block()).cuda()), 8, 16, 32)


def blocks():
    model = Chain(Block(), Block(), Block()).cuda()
    for block in model:
        block.compile(mode="reduce-overhead")
    train(model, 8, 8, 8)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 256)], key=["count"])
@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


def doubled(x):
    double[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y := torch.empty_like(x), x.numel())
    return y


def kernels():
    torch.compile(lambda x: doubled(x).sin())(doubled(torch.empty(4096, device="cuda")))


def products():
    def product(a, b):
        return (a @ b).relu()

    def halves(*shape):
        return torch.empty(shape, dtype=torch.float16, device="cuda")

    torch.compile(product)(halves(2048, 2047), halves(2047, 2048))
    options = {"max_autotune": True, "test_configs.max_mm_configs": 2}
    torch.compile(lambda a, b: product(a, b), options=options)(halves(64, 64), halves(64, 64))


def numbered():
    """The same graphs on each device, from traces that are not the same."""
    x = torch.empty(8, device="cuda")
    torch.compile(lambda x: x + 1 if x.device.index < 8 else x)(x)
    torch.compile(lambda x: x + 1 if x.device != torch.device("cuda", 9) else x)(x)


def joined():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())


def drawn():
    def unstorable(x):
        return x * random.uniform(0, 1)

    torch.compile(unstorable)(torch.empty(8, device="cuda"))


def ddp():
    joined()
    model = Chain(Block(512), Block(512)).cuda()
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4, init_sync=False)
    with model.no_sync():  # a fake group has no results for the reducer
        train(torch.compile(model), width=512)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    joined()
    model = Chain(Block(), Block()).cuda()
    for block in model:
        block.compile()
        fully_shard(block)
    train(fully_shard(model))


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ.get("DEVICE", "0")))
    for name in sys.argv[1:]:
        globals()[name]()
    if os.environ.get("UNIMPORTED") in sys.modules:
        sys.exit("it has imported what it should not need")
