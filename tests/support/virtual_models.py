"""Factories, good and bad. Only workers import this."""

import torch
import triton
import triton.language as tl
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU()), torch.randn(4, 16)


def three_sizes():
    return mlp()[0], [(torch.randn(size, 16),) for size in (4, 9, 12)]


class _Checkpointed(nn.Linear):
    def forward(self, x):
        def attend(x):
            x = nn.Linear.forward(self, x)
            return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

        return torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)


def checkpointed():
    return _Checkpointed(16, 16, bias=False).half(), torch.randn(1, 2, 8, 16).half()


def keywords():
    return (lambda x, scale: x * scale), {"x": torch.randn(3, 5), "scale": torch.ones(5)}


class _Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1 << 20, 1 << 16)  # 256 GiB
        self.head = nn.Linear(1 << 16, 1 << 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def tied_on_meta():
    with torch.device("meta"):
        model = _Tied()
        return model, torch.ones(2, 3, dtype=torch.int64), torch.optim.SGD(model.parameters(), lr=0.1)


def branching():
    def model(x):
        x = x.sin()
        if x.sum() > 0:
            return x.cos()
        return x.exp()

    return model, torch.empty(8, device="meta")


def dividing_by_data():
    def model(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x * (1 / _count(x))

    return model, torch.empty(8, device="meta")


@torch.compiler.disable
def _count(x):
    return int(x.sum())


def variance():
    return (lambda x: x.var(1)), torch.empty(16384, 8192, device="meta")


def product():
    return nn.Linear(32, 32, bias=False).half(), torch.randn(32, 32).half()


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device="cuda")
    inputs = [torch.empty(2, 2, 256, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    return (lambda q, k, v: flex_attention(q, k, v, block_mask=mask)), inputs


def fp8():
    is_fnuz = torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx94")
    dtype = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn

    def model(x, weight, scale):
        return torch._scaled_mm(x.to(dtype), weight.t(), scale, scale, out_dtype=torch.bfloat16)

    return model, (torch.randn(16, 16), torch.randn(16, 16).to(dtype), torch.ones(()))


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=[])
@triton.jit
def in_graph(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at) * 2)


@triton.jit
def in_custom_op(x, y):
    at = tl.arange(0, 128)
    tl.store(y + at, tl.load(x + at) + 1)


@torch.library.custom_op("torchext_tests::increment", mutates_args=())
def _increment(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    in_custom_op[(1,)](x, y)
    return y


_increment.register_fake(torch.empty_like)


@torch.library.custom_op("torchext_tests::extension", mutates_args=(), device_types="cuda")
def _extension(x: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("no ROCm-capable device is detected")


_extension.register_fake(lambda x: x.new_empty(5, 3))


def with_extension():
    def model(x):
        x = _extension(x)
        torch._dynamo.graph_break()
        return x + 1

    return model, torch.randn(4)


def user_kernels():
    def model(x):
        y = torch.empty_like(x)
        in_graph[lambda meta: (128 // meta["BLOCK"],)](x, y)
        return _increment(y)

    return model, torch.randn(128)


@triton.jit
def staged_product(a, b, c, steps, N: tl.constexpr, K: tl.constexpr):
    rows, inner = tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((N, N), tl.float32)
    for step in range(steps):
        left = tl.load(a + step * N * K + rows[:, None] * K + inner[None, :])
        right = tl.load(b + step * N * K + inner[:, None] * N + rows[None, :])
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * N + rows[None, :], total)


def pipelined():
    def model(a):
        c = a.new_empty(32, 32, dtype=torch.float32)
        staged_product[(1,)](a, a, c, 8, N=32, K=64, num_stages=3)
        return c

    return model, torch.randn(8, 32, 64).half()


def raising_model():
    return nn.Linear(4, 4), torch.randn(2, 5)


def raising_factory():
    raise RuntimeError("the checkpoint is missing")


def model_alone():
    return nn.Linear(4, 4)


def swapped():
    return torch.randn(4), nn.Linear(4, 4)


def no_inputs():
    return nn.Linear(4, 4), None


def with_argument(size):
    return mlp()


def no_graph():
    return (lambda x: 3), torch.randn(4)
