"""Trains a small model as the arguments say, on DEVICE, and prints its eager and its compiled losses."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

DEVICE = os.environ.get("DEVICE", "cuda")


class Model(nn.Sequential):
    def forward(self, x):  # Dynamo skips torch's own under DDP
        return self[1](self[0](x))


def ddp(model, compile_):
    return compile_(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def fsdp(model, compile_):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    model[1].forward = compile_(model[1].forward)
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor(model, compile_):
    """The embedding's offset is compiled in, so each position has a graph of its own."""
    mesh = init_device_mesh(DEVICE, (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1.0": ColwiseParallel(),
        "1.2": RowwiseParallel(),
    }
    return compile_(parallelize_module(model, mesh["tensor"], plan, src_data_rank=None))


def losses(parallelize, compile_):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(64, 4096, bias=False), nn.ReLU(), nn.Linear(4096, 64, bias=False))
    model = parallelize(Model(nn.Embedding(16, 64), block).to(DEVICE), compile_)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in range(3):
        loss = model(
            torch.randint(16, (8,), generator=torch.manual_seed(step + dist.get_rank() // 2)).to(DEVICE)
        )
        (loss := loss.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.init_process_group("nccl", device_id=device)  # groups are then split, and named by a hash
    else:
        dist.init_process_group("gloo")
    found = {
        name: [[*losses(globals()[name], how)] for how in (lambda x: x, torch.compile)]
        for name in sys.argv[1:]
    }
    print(f"\n{json.dumps(found)}\n", end="")
    dist.destroy_process_group()
