"""What vLLM needs beyond the virtual GPU: no weights, no hardware's libraries, and requests that end."""

import contextlib
import os
import tempfile
from functools import partial
from typing import Any

import torch

from torchext.gpu import memory
from torchext.gpu.operators import replace
from torchext.gpu.stand_ins import nothing, untraced
from torchext.libraries import traffic
from torchext.libraries.server import Server, change_arguments, leave_rccl_alone
from torchext.libraries.vllm import inputs, nodes
from torchext.patching import Patches
from torchext.rehearsal import variants

# None of these is in vLLM's key.
_ARGUMENTS: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    **dict.fromkeys(("uds", "api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")),
    **dict.fromkeys(("otlp_traces_endpoint", "collect_detailed_traces", "kv_events_config")),
    "middleware": [],
    "grpc": False,
    "api_server_count": 1,
}


def _listen_privately(patches: Patches, module: Any) -> None:
    def changing(parse: Any) -> Any:
        def parse_args(*args: Any, **kwargs: Any) -> Any:
            parsed = parse(*args, **kwargs)
            if {"model", "api_server_count"} <= vars(parsed).keys():
                change_arguments(parsed, _ARGUMENTS)
                nodes.gather(parsed)
                inputs.add_adapters(parsed)
            return parsed

        return parse_args

    patches.wrap(module.FlexibleArgumentParser, "parse_args", changing)


def _load_no_weights(patches: Patches, module: Any) -> None:
    def changing(create: Any) -> Any:
        def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
            arguments.load_format, arguments.model_loader_extra_config = "dummy", {}
            nodes.gather(arguments)
            inputs.add_images(config := create(arguments, *args, **kwargs))
            return config

        return create_engine_config

    patches.wrap(module.EngineArgs, "create_engine_config", changing)


def _answer_views(patches: Patches, module: Any) -> None:
    """These two operators return another view of the same memory, which no schema can say."""

    def on_device(tensor: Any) -> Any:
        return memory.allocate(tensor.shape, tensor.stride(), tensor.dtype)

    native = module.torch.ops._C
    if hasattr(native, "weak_ref_tensor"):
        replace("_C::weak_ref_tensor", untraced(torch.Tensor.detach))
    if hasattr(native, "get_cuda_view_from_cpu_tensor"):
        replace("_C::get_cuda_view_from_cpu_tensor", untraced(on_device), "CPU")


class _Reducer:
    """Stands for AITER's. vLLM's passes go by whether there is one, and its operators have fake forms."""

    disabled, _pool = True, None
    capture = contextlib.nullcontext
    close = should_custom_ar = should_custom_ag = should_custom_rs = nothing


def _switch_off(name: str, patches: Patches, module: Any) -> None:
    patches.set(module, name, False)


def _stand_in_for_aiters_reducer(patches: Patches, module: Any) -> None:
    def create(reducer: Any, *_: Any, **__: Any) -> None:
        reducer._impl, reducer._register_graph_buffers = _Reducer(), False

    patches.set(module.AiterCustomAllreduce, "__init__", create)


def _sample_one_token(patches: Patches, module: Any) -> None:
    """A kernel counts each request's new tokens. That is one, once its prompt has been read."""

    def counting(sample: Any) -> Any:
        def call(runner: Any, hidden_states: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
            result = sample(runner, hidden_states, input_batch, *args, **kwargs)
            read = input_batch.num_computed_prefill_tokens_np + input_batch.num_scheduled_tokens
            runner.counts = (read >= input_batch.prefill_len_np).astype("int32")
            return result

        return call

    def reporting(sample_tokens: Any) -> Any:
        def call(runner: Any, *args: Any, **kwargs: Any) -> Any:
            output = sample_tokens(runner, *args, **kwargs)
            if hasattr(output, "num_sampled_tokens_np"):
                output.num_sampled_tokens_np = runner.counts
            return output

        return call

    patches.wrap(module.GPUModelRunner, "sample", counting, needs=["hidden_states", "input_batch"])
    patches.wrap(module.GPUModelRunner, "sample_tokens", reporting)


def _vary_sizes(patches: Patches, module: Any) -> None:
    """Those of the KV cache, and of a step: how many tokens requests bring together is a matter of timing."""

    def stepping(warm_up: Any) -> Any:
        def call(worker: Any) -> Any:
            result = warm_up(worker)
            for tokens in traffic.ladder(worker.vllm_config.scheduler_config.max_num_batched_tokens):
                worker.model_runner._dummy_run(tokens, skip_eplb=True)
            return result

        return call

    def naming(initialize: Any) -> Any:
        def call(worker: Any, kv_cache_config: Any) -> None:
            initialize(worker, kv_cache_config)
            layers = worker.vllm_config.compilation_config.static_forward_context.values()
            caches = [getattr(layer, "kv_cache", ()) for layer in layers]
            variants.vary_pool(caches, kv_cache_config.num_blocks)

        return call

    patches.wrap(module.Worker, "initialize_from_config", naming, needs=["kv_cache_config"])
    patches.wrap(module.Worker, "compile_or_warm_up_model", stepping)


_COMMUNICATORS = "distributed.device_communicators"
SERVER = Server(
    "vllm",
    variables={
        **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
        **dict.fromkeys(("VLLM_API_KEY", "VLLM_USE_RUST_FRONTEND", "VLLM_PORT", "VLLM_FORCE_AOT_LOAD")),
        "VLLM_CACHE_ROOT": os.path.join(tempfile.gettempdir(), "vllm"),  # a warm one would hide kernels
        **dict.fromkeys(("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"), "1000000"),
    },
    options=[
        {"bad_words": ["a b", "c"]},
        {"allowed_token_ids": [0, 1, 2]},
        {"min_tokens": 2, "stop_token_ids": [5]},
        {"structured_outputs": {"regex": "[\\s\\S]*"}},
        *({"prompt_logprobs": count} for count in (0, 1, 2, 4, 5, 8, 15, 16, 20)),
    ],
    readers=[
        *("v1/outputs.py", "v1/worker/gpu/async_utils.py", "v1/worker/gpu_model_runner.py"),
        "lora/ops/triton_ops/lora_kernel_metadata.py",  # a guess there means an adapter, so none is missed
    ],
    patches={
        "utils.argparse_utils": _listen_privately,
        "engine.arg_utils": _load_no_weights,
        "_custom_ops": _answer_views,
        "distributed.parallel_state": nodes.find_neighbours,
        "distributed.utils": nodes.meet_privately,
        "config.parallel": nodes.place_replicas,
        "v1.worker.dp_utils": nodes.assume_equal_batches,
        "v1.worker.gpu_worker": nodes.number_ranks_apart,
        f"{_COMMUNICATORS}.cuda_communicator": nodes.exchange_no_tokens,
        "lora.worker_manager": inputs.load_no_adapters,
        f"{_COMMUNICATORS}.pynccl": leave_rccl_alone,
        f"{_COMMUNICATORS}.custom_all_reduce": partial(_switch_off, "custom_ar"),
        f"{_COMMUNICATORS}.quick_all_reduce": partial(_switch_off, "quick_ar"),
        f"{_COMMUNICATORS}.aiter_custom_all_reduce": _stand_in_for_aiters_reducer,
        "v1.worker.gpu.model_runner": _sample_one_token,
    },
    patches_for_builds={"v1.worker.gpu_worker": _vary_sizes},
    inputs=inputs.ALLOWED,
)
