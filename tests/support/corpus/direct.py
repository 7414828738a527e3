"""Kernels written directly in Triton."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from support.corpus.case import written


@triton.jit
def span(n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return index, index < n


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.store(out + i, tl.load(x + i, inside) + tl.load(y + i, inside), inside)


@triton.jit
def axpy(x, y, a, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.store(y + i, a * tl.load(x + i, inside) + tl.load(y + i, inside), inside)


@triton.jit
def swiglu(gate, up, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    g = tl.load(gate + i, inside).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * tl.load(up + i, inside), inside)


@triton.jit
def clamp_half(x, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    v = tl.load(x + i, inside, other=float("nan"))
    scaled = v * tl.full((), 0.1, v.dtype)
    tl.store(out + i, tl.where(v != v, tl.full((), -float("inf"), v.dtype), scaled), inside)


@triton.jit
def dropout(x, out, seed, p, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.store(out + i, tl.where(tl.rand(seed, i) > p, tl.load(x + i, inside) / (1 - p), 0.0), inside)


@triton.jit
def adam(param, grad, mean, square, lr, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    g = tl.load(grad + i, inside)
    m = 0.9 * tl.load(mean + i, inside) + 0.1 * g
    v = 0.999 * tl.load(square + i, inside) + 0.001 * g * g
    tl.store(mean + i, m, inside)
    tl.store(square + i, v, inside)
    tl.store(param + i, tl.load(param + i, inside) - lr * m / (tl.sqrt_rn(v) + 1e-8), inside)


@triton.jit
def rotary(x, cos, sin, stride, HALF: tl.constexpr):
    row, i = x + tl.program_id(0) * stride, tl.arange(0, HALF)
    c, s = tl.load(cos + tl.program_id(0) * HALF + i), tl.load(sin + tl.program_id(0) * HALF + i)
    a, b = tl.load(row + i), tl.load(row + HALF + i)
    tl.store(row + i, a * c - b * s)
    tl.store(row + HALF + i, a * s + b * c)


@triton.jit
def transpose(x, out, rows, columns, TILE: tl.constexpr):
    r = tl.program_id(0) * TILE + tl.arange(0, TILE)
    c = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(x + r[:, None] * columns + c[None, :])
    tl.store(out + c[:, None] * rows + r[None, :], tl.trans(tile))


@triton.jit
def embedding(table, ids, out, size, WIDTH: tl.constexpr):
    token, i = tl.load(ids + tl.program_id(0)), tl.arange(0, WIDTH)
    tl.device_assert(token < size, "token out of range")
    tl.store(out + tl.program_id(0) * WIDTH + i, tl.load(table + token * WIDTH + i))


@triton.jit
def unpack_int4(packed, scale, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    nibble = (tl.load(packed + i // 2, inside) >> (4 * (i % 2))) & 15
    tl.store(out + i, (nibble - 8).to(tl.float16) * tl.load(scale + i // 32, inside), inside)


@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    v = tl.load(x + i, inside)
    tl.store(out + i, 0.5 * v * (1 + libdevice.tanh(0.7978845608 * (v + 0.044715 * v * v * v))), inside)


@triton.jit
def special(x, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    v = tl.load(x + i, inside)
    tl.store(out + i, libdevice.erf(v) + libdevice.log1p(v) * libdevice.expm1(v), inside)


@triton.jit
def polar(x, y, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    a, b = tl.load(x + i, inside), tl.load(y + i, inside)
    tl.store(out + i, libdevice.pow(a, b) * libdevice.cos(libdevice.atan2(a, b)), inside)


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * columns + i
    v = tl.load(x + at, i < columns, other=-float("inf"))
    e = tl.exp(v - tl.max(v))
    tl.store(out + at, e / tl.sum(e), i < columns)


@triton.jit
def layer_norm(x, weight, bias, out, columns, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + i, i < columns
    v = tl.load(x + at, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, v - tl.sum(v) / columns, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / columns + 1e-5)
    tl.store(out + at, centred * scale * tl.load(weight + i, inside) + tl.load(bias + i, inside), inside)


@triton.jit
def rms_norm(x, out, columns, BLOCK: tl.constexpr):
    row, total = tl.program_id(0) * columns, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        i = start + tl.arange(0, BLOCK)
        v = tl.load(x + row + i, i < columns, other=0.0).to(tl.float32)
        total += v * v
    scale = tl.rsqrt(tl.sum(total) / columns + 1e-6)
    for start in range(0, columns, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(out + row + i, tl.load(x + row + i, i < columns) * scale, i < columns)


@triton.jit
def cross_entropy(logits, labels, loss, classes, BLOCK: tl.constexpr):
    row, peak, total = logits + tl.program_id(0) * classes, -float("inf"), 0.0
    for start in range(0, classes, BLOCK):
        i = start + tl.arange(0, BLOCK)
        v = tl.load(row + i, i < classes, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(v))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(v - higher))
        peak = higher
    tl.store(
        loss + tl.program_id(0), peak + tl.log(total) - tl.load(row + tl.load(labels + tl.program_id(0)))
    )


@triton.jit
def argmax(x, out, BLOCK: tl.constexpr):
    tl.store(
        out + tl.program_id(0), tl.argmax(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 0)
    )


@triton.jit
def column_sums(x, out, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + c, tl.sum(tl.load(x + tl.arange(0, ROWS)[:, None] * stride + c[None, :]), 0))


@triton.jit
def histogram(x, out, BLOCK: tl.constexpr, BINS: tl.constexpr):
    tl.store(out + tl.arange(0, BINS), tl.histogram(tl.load(x + tl.arange(0, BLOCK)), BINS))


@triton.jit
def cumulative_sum(x, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.store(out + i, tl.cumsum(tl.load(x + i, inside, other=0), 0), inside)


@triton.jit
def compose(decay, value, next_decay, next_value):
    return decay * next_decay, value * next_decay + next_value


@triton.jit
def linear_recurrence(decay, value, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _, state = tl.associative_scan((tl.load(decay + i), tl.load(value + i)), 0, compose)
    tl.store(out + i, state)


@triton.jit
def reverse_product(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, tl.cumprod(tl.load(x + at), 1, reverse=True))


@triton.jit
def sort(x, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.sort(tl.load(x + i)))


@triton.jit
def product(a, b, n, k, start, stop, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TYPE: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((M, N), TYPE)
    for step in range(start, stop, K):
        inner = step + tl.arange(0, K)
        left = tl.load(a + rows[:, None] * k + inner[None, :])
        total = tl.dot(left, tl.load(b + inner[:, None] * n + columns[None, :]), total, out_dtype=TYPE)
    return total, rows[:, None] * n + columns[None, :]


@triton.jit
def matmul(a, b, out, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TYPE: tl.constexpr):
    total, at = product(a, b, n, k, 0, k, M, N, K, TYPE)
    tl.store(out + at, total)


@triton.jit
def matmul_split_k(a, b, out, n, k, part, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    start = tl.program_id(2) * part
    total, at = product(a, b, n, k, start, start + part, M, N, K, tl.float32)
    tl.atomic_add(out + at, total)


@triton.jit
def attention(
    q, k, v, out, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    rows, d = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    query = tl.load(q + rows[:, None] * D + d[None, :])
    peak, weight = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    total = tl.zeros((M, D), tl.float32)
    for start in range(0, length, N):
        keys = start + tl.arange(0, N)
        score = tl.dot(query, tl.load(k + keys[None, :] * D + d[:, None])) * scale
        if CAUSAL:
            score = tl.where(rows[:, None] >= keys[None, :], score, -float("inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        p, fade = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(v + keys[:, None] * D + d[None, :])
        total = tl.dot(p.to(values.dtype), values, total * fade[:, None])
        peak, weight = higher, weight * fade + tl.sum(p, 1)
    tl.store(out + rows[:, None] * D + d[None, :], total / weight[:, None])


@triton.jit
def paged_decode(q, keys, values, pages, out, count, PAGE: tl.constexpr, D: tl.constexpr):
    d, peak, weight = tl.arange(0, D), -float("inf"), 0.0
    query, total = tl.load(q + tl.program_id(0) * D + d).to(tl.float32), tl.zeros((D,), tl.float32)
    for slot in range(count):
        at = (tl.load(pages + slot) * PAGE + tl.arange(0, PAGE))[:, None] * D + d[None, :]
        score = tl.sum(tl.load(keys + at) * query[None, :], 1)
        higher = tl.maximum(peak, tl.max(score))
        p, fade = tl.exp(score - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(p[:, None] * tl.load(values + at), 0)
        peak, weight = higher, weight * fade + tl.sum(p)
    tl.store(out + tl.program_id(0) * D + d, total / weight)


@triton.jit
def scatter_add(x, index, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.atomic_add(out + tl.load(index + i, inside), tl.load(x + i, inside), inside)


@triton.jit
def absolute_max(x, out, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.atomic_max(out, tl.max(tl.abs(tl.load(x + i, inside, other=0.0))))


@triton.jit
def locked_sum(x, out, lock, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + i, tl.load(out + i) + tl.load(x + tl.program_id(0) * BLOCK + i))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def quantise(x, out, scales, BLOCK: tl.constexpr, LARGEST: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(v)), 1e-10) / LARGEST
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + i, (v / scale).to(out.dtype.element_ty))


@triton.jit
def dequantise(x, out, scale, n, BLOCK: tl.constexpr):
    i, inside = span(n, BLOCK)
    tl.store(out + i, tl.load(x + i, inside).to(tl.float32) * scale, inside)


def _matmul(kind, name, operand, result, total=tl.float32, options=None, tile=(64, 64, 32)):
    shape = dict(zip("MNK", tile, strict=True))
    return written(
        kind, matmul, f"*{operand} *{operand} *{result} i32 i32", name, options, TYPE=total, **shape
    )


def cases():
    unfused, flushing = {"enable_fp_fusion": False}, {"allow_flush_denorm": True}
    heads = "*{0} *{0} *{0} *{0} i32 fp32"
    return [
        written("pointwise", add, "*fp32 *fp32 *fp32 i32", BLOCK=1024),
        written("pointwise", axpy, "*fp64 *fp64 fp64 i32", BLOCK=512),
        written("pointwise", axpy, "*fp32 *fp32 fp32 i32", "axpy_unfused", unfused, BLOCK=512),
        written("pointwise", swiglu, "*bf16 *bf16 *bf16 i32", options=flushing, BLOCK=1024),
        written("pointwise", clamp_half, "*fp16 *fp16 i32", BLOCK=512),
        written("pointwise", clamp_half, "*bf16 *bf16 i32", "clamp_bfloat", BLOCK=512),
        written("pointwise", dropout, "*fp32 *fp32 i64 fp32 i32", BLOCK=512),
        written("pointwise", adam, "*fp32 *fp32 *fp32 *fp32 fp32 i32", BLOCK=512),
        written("pointwise", rotary, "*fp16 *fp16 *fp16 i32", HALF=64),
        written("pointwise", transpose, "*fp16 *fp16 i32 i32", TILE=64),
        written("pointwise", embedding, "*bf16 *i64 *bf16 i32", options={"debug": True}, WIDTH=512),
        written("pointwise", unpack_int4, "*u8 *fp16 *fp16 i32", BLOCK=1024),
        written("libdevice", gelu, "*fp32 *fp32 i32", BLOCK=512),
        written("libdevice", special, "*fp32 *fp32 i32", BLOCK=256),
        written("libdevice", special, "*fp64 *fp64 i32", "special_double", BLOCK=256),
        written("libdevice", polar, "*fp32 *fp32 *fp32 i32", BLOCK=256),
        written("reduction", softmax, "*fp32 *fp32 i32", BLOCK=1024),
        written("reduction", layer_norm, "*fp16 *fp16 *fp16 *fp16 i32", options={"num_warps": 8}, BLOCK=4096),
        written("reduction", rms_norm, "*bf16 *bf16 i32", BLOCK=1024),
        written("reduction", cross_entropy, "*bf16 *i64 *fp32 i32", BLOCK=2048),
        written("reduction", argmax, "*fp32 *i32", BLOCK=1024),
        written("reduction", column_sums, "*fp32 *fp32 i32", ROWS=64, COLUMNS=32),
        written("reduction", histogram, "*i32 *i32", BLOCK=512, BINS=64),
        written("scan", cumulative_sum, "*i32 *i32 i32", BLOCK=1024),
        written("scan", linear_recurrence, "*fp32 *fp32 *fp32", BLOCK=512),
        written("scan", reverse_product, "*fp32 *fp32", ROWS=8, COLUMNS=128),
        written("scan", sort, "*fp32", BLOCK=128),
        _matmul("matmul", "matmul_fp16", "fp16", "fp16"),
        _matmul("matmul", "matmul_bf16", "bf16", "bf16", tile=(128, 128, 64), options={"num_warps": 8}),
        _matmul("matmul", "matmul_fp32", "fp32", "fp32", tile=(32, 32, 16)),
        _matmul("matmul", "matmul_int8", "i8", "i32", tl.int32),
        _matmul(
            "matmul", "matmul_tuned", "fp16", "fp32", options={"waves_per_eu": 2, "matrix_instr_nonkdim": 16}
        ),
        written("attention", attention, heads.format("fp16"), M=64, N=32, D=64, CAUSAL=False),
        written(
            "attention", attention, heads.format("bf16"), "attention_causal", M=64, N=64, D=64, CAUSAL=True
        ),
        written("attention", paged_decode, "*fp16 *fp16 *fp16 *i32 *fp16 i32", PAGE=16, D=128),
        written("atomics", matmul_split_k, "*fp16 *fp16 *fp32 i32 i32 i32", M=32, N=32, K=32),
        written("atomics", scatter_add, "*fp32 *i64 *fp32 i32", BLOCK=256),
        written("atomics", scatter_add, "*fp16 *i32 *fp16 i32", "scatter_add_half", BLOCK=512),
        written("atomics", absolute_max, "*fp32 *fp32 i32", BLOCK=1024),
        written("atomics", locked_sum, "*fp32 *fp32 *i32", BLOCK=256),
        written("fp8", quantise, "*bf16 *fp8e4nv *fp32", BLOCK=512, LARGEST=448.0),
        written("fp8", quantise, "*fp16 *fp8e4b8 *fp32", "quantise_fnuz", BLOCK=512, LARGEST=240.0),
        written("fp8", dequantise, "*fp8e5 *fp16 fp32 i32", BLOCK=1024),
        _matmul("fp8", "matmul_fp8", "fp8e4nv", "fp16", tile=(32, 32, 64)),
        _matmul("fp8", "matmul_fp8_fnuz", "fp8e4b8", "fp16", tile=(32, 32, 64)),
    ]
