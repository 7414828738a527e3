"""Megatron-Core's GPT with its own layers, each split across all ranks. It compiles its fused operators."""

import os

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("cpu:gloo,cuda:nccl")
ranks = torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(ranks)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=1,
    hidden_size=64,
    num_attention_heads=4,
    tensor_model_parallel_size=ranks,
    bf16=True,
    params_dtype=torch.bfloat16,
    bias_activation_fusion=True,
    bias_dropout_fusion=True,
    finalize_model_grads_func=finalize_model_grads,
)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=32).cuda().bfloat16()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, bf16=True), [model])


def forward(_, model):
    tokens, positions = torch.randint(128, (2, 32)).cuda(), torch.arange(32).expand(2, 32).cuda()
    return model(tokens, positions, None, labels=tokens), lambda losses: (losses.mean(), {})


for _ in range(2):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=32,
        micro_batch_size=2,
    )
    optimizer.step()
