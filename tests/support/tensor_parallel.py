"""A tensor-parallel layer on the CPU. As a program it is one of two ranks: FILE STRICT RANK."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from support.inductor_cpu import Graphs, serve
from torchext.lookup.role import Role
from torchext.store import Store


def layer_and_shards(whole):
    mesh = init_device_mesh("cpu", (2,))
    parts = {axis: whole.chunk(2, axis)[dist.get_rank()].contiguous() for axis in (1, 0)}
    shards = [DTensor.from_local(part, mesh, [Shard(axis)]) for axis, part in parts.items()]
    return lambda left, right: (left @ right).full_tensor(), *shards


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch._inductor.config.compile_threads = 1
    if hasattr(torch.compiler.config, "compile_on_one_rank"):
        torch.compiler.config.compile_on_one_rank = True
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[3]))
    whole, graphs = (
        torch.arange(16.0).reshape(4, 4),
        Graphs(Store.open(), strict=sys.argv[2] == "1", role=Role.NODE),
    )
    assert serve(graphs, *layer_and_shards(whole))[0].equal(whole @ whole)
    dist.destroy_process_group()
