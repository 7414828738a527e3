"""Loads plugins as a vLLM worker does, then launches vLLM's kernels through vLLM's own wrappers."""

import torch
from vllm.plugins import load_general_plugins

from support import fake_hip
from torchext.hooks import triton_hook

assert triton_hook.active() is None
load_general_plugins()
fake_hip.activate()
assert triton_hook.active() is not None


def ints(*shape):
    return torch.zeros(shape or (4,), dtype=torch.int32)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def batching():
    from vllm.v1.attention.ops import common
    from vllm.v1.worker.gpu import input_batch as batch

    row, table = ints(), ints(4, 32)
    batch.prepare_prefill_inputs(row, table, row, row, table, row, row)
    batch.prepare_pos_seq_lens(row, row, row, row.long(), row)
    batch.combine_sampled_and_draft_tokens(row, row, row, row, row, row, table, row, 4)
    batch.get_num_sampled_and_rejected(row, row, row, row, row)
    batch.post_update(row, row, row, table, table, row, row, row, table, row)
    batch.post_update_num_computed_tokens(row, row, row)
    batch.expand_idx_mapping(row, 8, row, 2)
    common.pack_seq_triton(halves(4, 64), row + 1)
    common.unpack_seq_triton(halves(4, 1, 64), row + 1)


def sampling():
    from vllm.v1.worker.gpu.metrics.logits import get_num_nans
    from vllm.v1.worker.gpu.sample import gumbel, min_p

    logits, each = torch.zeros(4, 2048), torch.ones(4)
    gumbel.apply_temperature(logits, ints(), each)
    gumbel.gumbel_sample(logits, ints(), each, ints().long(), ints().long(), True, False)
    get_num_nans(logits)
    min_p.apply_min_p(logits, ints(), each)


def attention():
    from vllm.v1.attention.ops import triton_decode_attention as decode
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    q, pages, table = halves(4, 8, 64), halves(4, 16, 2, 64), ints(4, 4)
    lse, partial = torch.zeros(8, 4), torch.zeros(4, 8, 2, 65)
    unified_attention(
        q, pages, pages, q, ints(5), 2, ints(), 16, 0.1, True, (-1, -1), table, 0, None, None, None
    )
    for buffer in (pages, halves(4, 16, 8, 64)):  # grouped, and one key head for each query head
        decode.decode_attention_fwd(q, buffer, buffer, q, lse, table, ints(), partial, 2, 0.1, 16)
    context_attention_fwd(q, q, q, q, ints(), ints(), 4)
    merge_attn_states(q, q, lse, q, lse)


def layers():
    from vllm.model_executor.layers.quantization import awq_triton
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    weights, scales, zeros = ints(128, 16), halves(1, 128), ints(1, 16)
    awq_triton.awq_dequantize_triton(weights, scales, zeros)
    awq_triton.awq_gemm_triton(halves(32, 128), weights, scales, zeros, 1)
    square = torch.zeros(64, 64, dtype=torch.int8)
    triton_scaled_mm(square, square, torch.ones(1, 1), torch.ones(1, 1), torch.float16)


for family in (batching, sampling, attention, layers):
    family()
