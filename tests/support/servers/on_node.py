"""What vLLM lacks on the stand-in node: RCCL, its own kernels for this GPU, and tokens from its sampler."""

import os
import warnings

import numpy as np
import torch
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from support.node.eagerly import compute_on_host
from support.servers.cuda_wheel import nothing


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, *_, out=None):
    """cuBLAS knows no FNUZ type."""
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype) if out is None else out


libraries = {}
with warnings.catch_warnings(action="ignore"):
    libraries["aten"] = compute_on_host(("cumsum", "sort", "topk", "nonzero"))  # CUB asks for NVIDIA's code
    for name in ("aten::_scaled_mm", "aten::_scaled_mm.out"):
        libraries["aten"].m.impl(name, torch._C.DispatchKey.CUDA, scaled_mm, False)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space = name.partition("::")[0]
        if space.startswith(("_C", "_moe_C")) and not torch._library.utils.lookup_op(name)._schema.returns:
            library = libraries.setdefault(space, torch.library.Library(space, "IMPL"))
            library.m.impl(name, torch._C.DispatchKey.CUDA, nothing, False)
    libraries["_C"].m.impl("weak_ref_tensor", torch._C.DispatchKey.CUDA, torch.Tensor.detach, False)
    libraries["_C"].m.impl(
        "get_cuda_view_from_cpu_tensor", torch._C.DispatchKey.CPU, lambda tensor: tensor.cuda(), False
    )


def fake_group(options, _):
    return FakeProcessGroup._create_internal(
        options.group_rank, options.group_size, FakeProcessGroup.Options()
    )


distributed_c10d.Backend._ensure_backend_registered("nccl")
distributed_c10d.Backend._plugins["NCCL"] = distributed_c10d.Backend._BackendPlugin(fake_group, True)


def sample_tokens(runner, *args, original=GPUModelRunner.sample_tokens):
    batch = runner.execute_model_state and runner.execute_model_state.input_batch
    output = original(runner, *args)
    if hasattr(output, "sampled_token_ids") and batch:
        lengths = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        output.num_sampled_tokens_np = np.where(lengths < batch.prefill_len_np, 0, 1)
        output.sampled_token_ids = np.zeros_like(output.sampled_token_ids)
    return output


def zeros(tensors):
    return tensors._replace(
        **{
            name: torch.zeros_like(it, device="cpu")
            for name, it in tensors._asdict().items()
            if torch.is_tensor(it)
        }
    )


def load_model(runner, *args, original=GPUModelRunner.load_model, **kwargs):
    """As if a constant came from the checkpoint."""
    original(runner, *args, **kwargs)
    if epsilon := os.environ.get("EPSILON_IN_THE_WEIGHTS"):
        runner.model.model.norm.variance_epsilon = float(epsilon)


GPUModelRunner.load_model = load_model
GPUModelRunner.sample_tokens = sample_tokens
LogprobsTensors.to_cpu_nonblocking = zeros
