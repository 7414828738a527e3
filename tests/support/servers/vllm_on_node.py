"""What vLLM lacks on the stand-in node: RCCL, its own kernels for this GPU, and tokens from its sampler."""

import os
import warnings
from unittest import mock

import numpy as np
import torch
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from support.node.eagerly import compute_on_host
from support.servers.on_node import libraries, nothing, skip_native_kernels

# CUB asks for NVIDIA's code, and vLLM reads the lengths of images and which adapters a batch has.
COMPUTED = ("cumsum", "sort", "topk", "nonzero", "sub", "eq", "all", "_unique", "copy_", "fill_")


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, *_, out=None):
    """cuBLAS knows no FNUZ type."""
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype) if out is None else out


with warnings.catch_warnings(action="ignore"):
    libraries["aten"] = compute_on_host(COMPUTED)
    for name in ("aten::_scaled_mm", "aten::_scaled_mm.out"):
        libraries["aten"].m.impl(name, torch._C.DispatchKey.CUDA, scaled_mm, False)
    skip_native_kernels("_C", "_moe_C")
    libraries["_C"].m.impl("weak_ref_tensor", torch._C.DispatchKey.CUDA, torch.Tensor.detach, False)
    libraries["_C"].m.impl(
        "get_cuda_view_from_cpu_tensor", torch._C.DispatchKey.CPU, lambda tensor: tensor.cuda(), False
    )


class Rccl:
    """Replicas have no other way to each other's experts."""

    disabled, nccl_version = False, 0

    def __getattr__(self, name):
        return nothing


def over_rccl(exchange):
    def call(communicator, *args, **kwargs):
        with mock.patch.object(communicator, "pynccl_comm", Rccl()):
            return exchange(communicator, *args, **kwargs)

    return call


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
CudaCommunicator.all_gatherv = over_rccl(CudaCommunicator.all_gatherv)
CudaCommunicator._reduce_scatterv = over_rccl(CudaCommunicator._reduce_scatterv)
