# mypy: allow-untyped-decorators
"""The self-test's kernels: one of each kind that takes its own path through the compiler or the GPU."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def add(out: tl.tensor, x: tl.tensor, y: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


@triton.jit
def scalars(out: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor) -> None:
    tl.store(out, a.to(tl.float64))
    tl.store(out + 1, b.to(tl.float64))
    tl.store(out + 2, c.to(tl.float64))
    tl.store(out + 3, d.to(tl.float64))
    tl.store(out + 4, e.to(tl.float64))


@triton.jit
def gelu(out: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(x + at)
    inner = 0.7978845608028654 * (value + 0.044715 * value * value * value)
    tl.store(out + at, 0.5 * value * (1 + libdevice.tanh(inner)))


@triton.jit
def softmax(out: tl.tensor, x: tl.tensor, width: tl.tensor, N: tl.constexpr) -> None:
    at = tl.program_id(0) * width + tl.arange(0, N)
    inside = tl.arange(0, N) < width
    row = tl.load(x + at, inside, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), inside)


@triton.jit
def layer_norm(out: tl.tensor, x: tl.tensor, epsilon: tl.tensor, N: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at).to(tl.float32)
    centred = row - tl.sum(row, 0) / N
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred, 0) / N + epsilon))


@triton.jit
def argmax(out: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    tl.store(out + tl.program_id(0), tl.argmax(tl.load(x + tl.program_id(0) * N + tl.arange(0, N)), 0))


@triton.jit
def cumsum(out: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.cumsum(tl.load(x + at), 0))


@triton.jit
def gather(out: tl.tensor, table: tl.tensor, rows: tl.tensor, N: tl.constexpr) -> None:
    row = tl.load(table + tl.load(rows + tl.program_id(0)) * N + tl.arange(0, N))
    tl.store(out + tl.program_id(0) * N + tl.arange(0, N), row)


@triton.jit
def histogram(out: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    tl.atomic_add(out + tl.load(x + tl.program_id(0) * N + tl.arange(0, N)), 1)


@triton.jit
def widen(out: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)).to(tl.float16))


@triton.jit
def matmul(out: tl.tensor, a: tl.tensor, b: tl.tensor, size: tl.tensor, N: tl.constexpr) -> None:
    rows = tl.program_id(0) * N + tl.arange(0, N)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for start in range(0, size, N):
        inner = start + tl.arange(0, N)
        total += tl.dot(
            tl.load(a + rows * size + inner[None, :]), tl.load(b + inner[:, None] * size + columns)
        )
    tl.store(out + rows * size + columns, total)


@triton.jit
def attention(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, scale: tl.tensor, N: tl.constexpr
) -> None:
    rows, columns = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    at = rows * N + columns
    scores = tl.dot(tl.load(q + at), tl.trans(tl.load(k + at))) * scale
    scores = tl.where(columns <= rows, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    tl.store(out + at, tl.dot(weights.to(tl.float16), tl.load(v + at)))
