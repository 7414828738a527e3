"""Models for the backend's tests, in a module that a worker can import."""

import torch
import triton
import triton.language as tl
from torch import nn


@torch.library.custom_op("torchext_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@doubled.register_fake
def _(x):
    return torch.empty_like(x)


class TwoGraphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16, bias=False)
        self.scale = 0.5

    def forward(self, x):
        x = self.linear(doubled(x[1:]))
        torch._dynamo.graph_break()
        return x.tanh() * self.scale + torch.arange(16, device=x.device)


def two_graphs():
    return TwoGraphs(), (torch.randn(5, 16),)


@triton.jit
def increment(x_ptr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x_ptr + offsets, tl.load(x_ptr + offsets) + 1)


def with_kernel(x):
    y = x @ x
    increment[(1,)](y, BLOCK=64)
    return y


def user_kernel():
    return with_kernel, (torch.randn(8, 8),)
