"""Calls an operator of each kind of AITER's libraries, and says how long it took until all were ready."""

import json
import time

import torch

started = time.perf_counter()
import aiter  # noqa: E402
from aiter.ops.gemm_op_common import get_padded_m  # noqa: E402
from csrc.cpp_itfs.sampling.top_k_renorm_probs import top_k_renorm_probs  # noqa: E402


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda")


# The host's own answer, through ctypes. It sizes what follows.
rows = get_padded_m(17, 4096, 4096, 0)
weights, experts = empty(rows, 4), empty(rows, 4, dtype=torch.int32)
# Assembly, through ctypes.
aiter.topk_softmax_asm(weights, experts, torch.empty_like(experts), empty(rows, 128), True)
# HIP, through pybind11.
aiter.sigmoid(empty(rows, 256, dtype=torch.bfloat16))
# A template.
top_k_renorm_probs(empty(rows, 1024), None, 8)
# Composable Kernel.
sorted_ids, blocks, counts = (empty(size, dtype=torch.int32) for size in (8192, 256, 2))
aiter.moe_sorting_fwd(experts, weights, sorted_ids, empty(8192), blocks, counts, empty(rows, 256), 128, 32)
print(json.dumps({"rows": rows, "seconds": time.perf_counter() - started}))
