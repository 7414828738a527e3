"""The operators that only vLLM's ROCm build has. As there, none has a fake implementation."""

import torch

SCHEMAS = (
    "LLMM1(Tensor a, Tensor b, int rows) -> Tensor",
    "wvSplitK(Tensor a, Tensor b, Tensor? bias, int units) -> Tensor",
    "wvSplitKQ(Tensor a, Tensor b, Tensor? bias, Tensor! out, Tensor a_scale, Tensor b_scale, int units)"
    " -> ()",
    "paged_attention(Tensor! out, Tensor sums, Tensor maxima, Tensor scratch, Tensor query, Tensor keys,"
    " Tensor values, int heads, float scale, Tensor tables, Tensor lengths, Tensor? starts, int block,"
    " int longest, Tensor? slopes, str dtype, Tensor k_scale, Tensor v_scale, Tensor? out_scale, str mfma,"
    " bool interleaved) -> ()",
)


def product(a, b, *_):
    return b.new_empty(b.shape[0], a.shape[0])


def nothing(*_, **__):
    return None


library = torch.library.Library("_rocm_C", "DEF")
for schema in SCHEMAS:
    kernel = product if schema.endswith("Tensor") else nothing
    library.m.impl(library.define(schema), torch._C.DispatchKey.CUDA, kernel, False)  # as from C++
