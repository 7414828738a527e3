"""Ranks in two stages of a pipeline use what others tell them. Each stage has a kernel of its own."""

import os
import pathlib

import torch
import torch.distributed as dist
import triton
import triton.language as tl


@triton.jit
def fill(target, VALUE: tl.constexpr):
    tl.store(target, VALUE)


def main():
    dist.init_process_group("nccl")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    assert (dist.get_backend(), torch.cuda.device_count()) == ("nccl", 8)
    if rank == 0:
        pathlib.Path("prepared").write_text("by the first")
    dist.barrier()
    assert pathlib.Path("prepared").read_text() == "by the first"

    dist.broadcast_object_list(told := [{"seed": 7} if rank == 0 else None])
    dist.all_gather_object(gathered := [None] * size, "the same")
    dist.scatter_object_list(own := [None], list(range(size)) if rank == 0 else None)
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    dist.all_reduce(count := torch.ones((), dtype=torch.int64, device="cuda"))
    assert (told, gathered, own, count.item()) == ([{"seed": 7}], ["the same"] * size, [rank], size)

    alone, _ = dist.new_subgroups(1)
    dist.all_gather_object(gathered := [None], rank, alone)
    dist.reduce_scatter_tensor(part := count.new_zeros(1), count.new_ones(1), group=alone)
    assert (gathered, part.item()) == ([rank], 1)

    stage, peer = rank * 2 // size, (rank + size // 2) % size
    if stage == 0:
        dist.send_object_list([rank + 100], peer)
    dist.recv_object_list(heard := [None], peer)
    if stage == 1:
        dist.send_object_list([rank + 100], peer)
    assert heard == [peer + 100]
    fill[(1,)](count, stage)


if __name__ == "__main__":
    main()
