"""Each rank has its own shard of the data, and so its own lengths. With `ddp`, a model in pieces trains."""

import os
import random
import sys

import torch
from torch import nn


class Model(nn.Sequential):
    def forward(self, x, target):
        hidden = self[1](self[0](x).sin())
        torch._dynamo.graph_break()
        return hidden * target


def ddp():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=rank + 2, store=FakeStore())
    model = Model(*(nn.Linear(1024, 1024, bias=False, device="cuda") for _ in range(2)))
    model = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, init_sync=False))

    def step(x):
        with model.no_sync():  # a fake group has no results for the reducer
            model(x, torch.empty_like(x)).backward(torch.empty_like(x))

    return step


lengths = random.Random(rank := int(os.environ.get("RANK", "0")))
step = ddp() if "ddp" in sys.argv else torch.compile(lambda x: x.sin() + 1)
for _ in range(1 if "once" in sys.argv else 3):
    step(torch.empty(lengths.randrange(100, 128), 1024, device="cuda"))
