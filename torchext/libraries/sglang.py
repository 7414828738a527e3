"""What SGLang needs beyond the virtual GPU. It compiles through plain `torch.compile`, which is served."""

import inspect
import socket
from functools import partial
from typing import Any

from torchext.gpu import memory
from torchext.gpu.stand_ins import untraced
from torchext.libraries.server import Server, change_arguments, leave_rccl_alone
from torchext.needs import private
from torchext.patching import Patches
from torchext.rehearsal import variants

_ARGUMENTS: dict[str, Any] = {
    "host": "127.0.0.1",
    "load_format": "dummy",
    "disable_custom_all_reduce": True,
    "watchdog_timeout": 1e6,  # a step may wait for a compiler
    "tokenizer_worker_num": 1,
    **dict.fromkeys(("api_key", "admin_api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")),
    **dict.fromkeys(("nccl_port", "kv_events_config")),
    **dict.fromkeys(("enable_http2", "enable_ssl_refresh", "enable_trace", "grpc_mode"), False),
}
_BATCH = 24  # what the sampler's kernels are tuned for


def _listen_privately(patches: Patches, module: Any) -> None:
    def changing(create: Any) -> Any:
        def from_cli_args(parsed: Any) -> Any:
            if getattr(parsed, "nnodes", 1) > 1:
                raise SystemExit("torchext: SGLang is prebuilt only for one node; record a run of this one")
            with socket.create_server(("127.0.0.1", 0)) as free:  # it sends a request to itself
                changes = {**_ARGUMENTS, "port": free.getsockname()[1]}
            change_arguments(parsed, changes)
            return create(parsed)

        return staticmethod(from_cli_args)

    patches.wrap(module.ServerArgs, "from_cli_args", changing)


def _share_one_node(patches: Patches, module: Any) -> None:
    def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
        return [True] * int(group.size() if hasattr(group, "size") else group.world_size)

    patches.set(module, "in_the_same_node_as", in_the_same_node_as)


class _HipModule:
    def __init__(self, path: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        def launch(*args: Any) -> None:
            for argument in args:
                memory.forget(argument)

        return untraced(launch)


def _load_no_hip_modules(patches: Patches, module: Any) -> None:
    """They are built and stored, but their code would follow a virtual tensor's address."""
    patches.set(module, "_load", _HipModule)


def _vary_the_kv_cache(patches: Patches, module: Any) -> None:
    def naming(allocate: Any) -> Any:
        def call(runner: Any, *args: Any, **kwargs: Any) -> Any:
            result = allocate(runner, *args, **kwargs)
            pool = runner.token_to_kv_pool
            buffers = [value for name, value in vars(pool).items() if name.endswith("_buffer")]
            variants.vary_pool(buffers, pool.size + pool.page_size)
            return result

        return call

    patches.wrap(module.ModelRunner, "alloc_memory_pool", naming)


def _trace_in_each_order(name: str, patches: Patches, module: Any) -> None:
    """Dynamo ties equal sizes until it has seen them vary, so a node's first batches decide its graphs."""

    def varying(compiled: Any) -> Any:
        code, pgo, seen = inspect.unwrap(compiled).__code__, private("_dynamo.pgo"), set()

        def call(*tensors: Any) -> Any:
            if (dtypes := tuple(each.dtype for each in tensors)) not in seen:
                seen.add(dtypes)
                for batches in ((_BATCH, 1), (1, _BATCH)):
                    private("_dynamo.eval_frame").reset_code(code)
                    pgo.get_code_state().pop(pgo.CodeId.make(code), None)
                    for rows in batches:
                        compiled(*(each.new_zeros(rows, *each.shape[1:]) for each in tensors))
            return compiled(*tensors)

        return call

    patches.wrap(module, name, varying)


SERVER = Server(
    "sglang",
    variables={"SGLANG_HOST_IP": "127.0.0.1"},
    options=[
        {"min_tokens": 2, "stop_token_ids": [5]},
        {"regex": "[\\s\\S]*"},
        *({"echo": True, "logprobs": count} for count in range(10)),  # each up to 8 has its own kernel
    ],
    readers=["srt/managers/", "srt/layers/logprob_processor.py", "srt/utils/device.py"],
    patches={
        "srt.server_args": _listen_privately,
        "kernels.jit.utils.compile.loader": _load_no_hip_modules,
        "srt.distributed.parallel_state": _share_one_node,
        "srt.distributed.device_communicators.pynccl": leave_rccl_alone,
    },
    patches_for_builds={
        "srt.model_executor.model_runner": _vary_the_kv_cache,
        "srt.layers.sampler": partial(_trace_in_each_order, "multinomial_with_seed"),
        "srt.sampling.penalties": partial(_trace_in_each_order, "apply_scaling_penalties"),
    },
)
