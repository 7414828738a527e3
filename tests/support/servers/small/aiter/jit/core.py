"""As in AITER, an operator's Python finds its library and calls it."""

import os

import torch


def get_module(name):
    os.abort()


@torch.library.custom_op("aiter::norm", mutates_args=())
def norm(x: torch.Tensor) -> torch.Tensor:
    return get_module("norm").norm(x)


norm.register_fake(torch.empty_like)
