"""What vLLM needs beyond the virtual GPU: no weights, no hardware's libraries, and requests that end."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchext._imports import when_imported
from torchext.inductor.role import Role
from torchext.patching import MissingHookPoint, Patches, probing
from torchext.processes import send
from torchext.servers import traffic
from torchext.virtual import device, memory, messages, variants
from torchext.virtual.operators import replace
from torchext.virtual.properties import DEVICE_COUNT
from torchext.virtual.stand_ins import nothing, untraced
from torchext.virtual.worker import Worker

_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_API_KEY": None,
    "VLLM_USE_RUST_FRONTEND": None,
}
# None of these is in vLLM's key.
_ARGUMENTS: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    **dict.fromkeys(
        ("uds", "api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "otlp_traces_endpoint")
    ),
    **dict.fromkeys(("collect_detailed_traces", "kv_events_config")),
    "middleware": [],
    "grpc": False,
    "api_server_count": 1,
}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"bad_words": ["a b", "c"]},
    {"allowed_token_ids": [0, 1, 2]},
    {"min_tokens": 2, "stop_token_ids": [5]},
    {"structured_outputs": {"regex": "[\\s\\S]*"}},
    *({"prompt_logprobs": count} for count in (0, 1, 2, 4, 5, 8, 15, 16, 20)),
)


_READERS = ("v1/outputs.py", "v1/worker/gpu/async_utils.py", "v1/worker/gpu_model_runner.py")


def join(patches: Patches, role: Role) -> None:
    """In each process of a command, once it has imported vLLM."""
    for name, value in {**_VARIABLES, "VLLM_CACHE_ROOT": tempfile.mkdtemp()}.items():
        patches.set_variable(name, value)
    Worker.current.readers += tuple(os.path.join(sys.modules["vllm"].__path__[0], each) for each in _READERS)
    device.offer(patches, DEVICE_COUNT)
    traffic.drive(patches, role, _OPTIONS)
    for module, patch in _PATCHES.items():
        when_imported(module, partial(_attempt, patches, patch, module))
    if role is Role.BUILD:
        variants.record(patches)
        when_imported(_WORKER, partial(_attempt, patches, _vary_sizes, _WORKER))


def _attempt(patches: Patches, patch: Callable[[Patches, Any], None], module: str) -> None:
    try:
        with probing():
            patch(patches, sys.modules[module])
    except MissingHookPoint as error:
        Worker.current.note(f"torchext does not know this release of vLLM: {error.message}")


def _listen_privately(patches: Patches, module: Any) -> None:
    def changing(parse: Any) -> Any:
        def parse_args(*args: Any, **kwargs: Any) -> Any:
            parsed = parse(*args, **kwargs)
            if {"model", "host"} <= vars(parsed).keys():
                vars(parsed).update({name: value for name, value in _ARGUMENTS.items() if name in parsed})
                send(messages.Serving())
            return parsed

        return parse_args

    patches.wrap(module.FlexibleArgumentParser, "parse_args", changing)


def _load_no_weights(patches: Patches, module: Any) -> None:
    def changing(create: Any) -> Any:
        def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
            arguments.load_format, arguments.model_loader_extra_config = "dummy", {}
            if arguments.distributed_executor_backend == "ray":
                arguments.distributed_executor_backend = "mp"
            return create(arguments, *args, **kwargs)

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


def _share_one_node(patches: Patches, module: Any) -> None:
    patches.set(
        module,
        "in_the_same_node_as",
        lambda group, source_rank=0: [True] * (group.size() if hasattr(group, "size") else group.world_size),
    )


def _leave_rccl_alone(patches: Patches, module: Any) -> None:
    """Without the library, vLLM reduces through torch's process groups. Its graphs are the same."""

    def lacking(*_: Any) -> None:
        raise OSError("a virtual GPU has no RCCL")

    patches.set(module, "NCCLLibrary", lacking)


class _Reducer:
    """Stands for AITER's. vLLM's passes go by whether there is one, and its operators have fake forms."""

    disabled, _pool = True, None
    capture = contextlib.nullcontext
    close = should_custom_ar = should_custom_ag = should_custom_rs = nothing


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
            variants.vary_pool(
                [getattr(layer, "kv_cache", ()) for layer in layers], kv_cache_config.num_blocks
            )

        return call

    patches.wrap(module.Worker, "initialize_from_config", naming, needs=["kv_cache_config"])
    patches.wrap(module.Worker, "compile_or_warm_up_model", stepping)


_WORKER = "vllm.v1.worker.gpu_worker"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_PATCHES: dict[str, Callable[[Patches, Any], None]] = {
    "vllm.utils.argparse_utils": _listen_privately,
    "vllm.engine.arg_utils": _load_no_weights,
    "vllm._custom_ops": _answer_views,
    "vllm.distributed.parallel_state": _share_one_node,
    f"{_COMMUNICATORS}.pynccl": _leave_rccl_alone,
    f"{_COMMUNICATORS}.custom_all_reduce": lambda patches, module: patches.set(module, "custom_ar", False),
    f"{_COMMUNICATORS}.quick_all_reduce": lambda patches, module: patches.set(module, "quick_ar", False),
    f"{_COMMUNICATORS}.aiter_custom_all_reduce": _stand_in_for_aiters_reducer,
    "vllm.v1.worker.gpu.model_runner": _sample_one_token,
}
