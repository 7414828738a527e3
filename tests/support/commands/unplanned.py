"""Compiles that no graph's look-up shows: unplanned.py NAME ..."""

import os
import subprocess
import sys
import tempfile

import torch


def descent():
    """Here each step to smaller blocks is faster."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.bench = lambda _, launcher, *args, **kwargs: launcher.config.kwargs.get("XBLOCK", 1)
    halve = torch.compile(lambda x: x / 2, options={"coordinate_descent_tuning": True})
    halve(torch.empty(1 << 14, device="cuda"))


def halved():
    torch.compile(lambda x: x / 2)(torch.empty(4, device="cuda"))


def combined():
    options = {"combo_kernels": True, "combo_kernel_per_subkernel_blocks": True}
    both = torch.compile(lambda x, y: (x.sin(), y.cos()), options=options)
    both(torch.empty(1 << 14, device="cuda"), torch.empty(1 << 10, device="cuda"))


def outer_product():
    torch.bmm(torch.empty(2, 8, 1, device="cuda"), torch.empty(2, 1, 8, device="cuda"))


def block_sparse():
    weight = torch.ones(16, 16, dtype=torch.float16).to_sparse_bsr((16, 16)).cuda()
    torch.nn.functional.linear(torch.empty(16, 16, dtype=torch.float16, device="cuda"), weight)


def steered_by_an_outer_product():
    """Its values stay known, though a kernel is launched for it."""
    ones = torch.ones(1, 1, 1, device="cuda")
    assert (ones * 2 @ (ones * 3)).item() == 6


def foreign_override():
    from torch._native import registry

    registry.register_op_override("flydsl", "aten", "tril", "CUDA", lambda *_: True, lambda x, *_: x.clone())
    torch.empty(2, 2, device="cuda").tril()


def compilers():
    os.chdir(tempfile.mkdtemp())
    os.system("touch direct.c hidden.c; echo cc -c hidden.c > build.sh")
    subprocess.run(["cc", "-c", "direct.c"], check=True)
    subprocess.run(["sh", "build.sh"], check=True)
    os.system("./absent/hipcc -c absent.hip")


for name in sys.argv[1:]:
    globals()[name]()
