"""What SGLang needs beyond the virtual GPU. It compiles through plain `torch.compile`, which is served."""

import socket
from typing import Any

from torchext.gpu import memory
from torchext.gpu.stand_ins import untraced
from torchext.gpu.state import VirtualGpu
from torchext.job.misses import Miss, Reason
from torchext.libraries.server import Server, change_arguments, leave_rccl_alone, share_one_node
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


def _listen_privately(patches: Patches, module: Any) -> None:
    def changing(create: Any) -> Any:
        def from_cli_args(parsed: Any) -> Any:
            with socket.create_server(("127.0.0.1", 0)) as free:  # it sends a request to itself
                changes = {**_ARGUMENTS, "port": free.getsockname()[1]}
            change_arguments(parsed, changes)
            return create(parsed)

        return staticmethod(from_cli_args)

    patches.wrap(module.ServerArgs, "from_cli_args", changing)


class _HipModule:
    def __init__(self, path: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        def launch(*args: Any) -> None:
            for argument in args:
                memory.forget(argument)

        return untraced(launch)


def _build_no_hip_modules(patches: Patches, module: Any) -> None:
    """SGLang builds some kernels with hipcc at their first use, and has a cache of its own for those."""

    def counting(find: Any) -> Any:
        def call(*, spec: Any, scope: Any) -> Any:
            if find(spec=spec, scope=scope) is None:
                detail = "SGLang builds it with hipcc, unless its own cache has it; a pack holds none"
                Miss("kernel", spec.module_name, Reason.COMPILED_ON_THE_NODE, detail).count()
                VirtualGpu.current.note("SGLang's own HIP modules are not in the pack")
            return scope

        return call

    patches.wrap(module, "_find_prebuilt", counting, needs=["spec", "scope"])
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


SERVER = Server(
    "sglang",
    variables={"SGLANG_HOST_IP": "127.0.0.1"},
    options=[{"min_tokens": 2, "stop_token_ids": [5]}, {"regex": "[\\s\\S]*"}, {"echo": True, "logprobs": 2}],
    readers=["srt/managers/", "srt/layers/logprob_processor.py", "srt/utils/device.py"],
    patches={
        "srt.server_args": _listen_privately,
        "kernels.jit.utils.compile.loader": _build_no_hip_modules,
        "srt.distributed.parallel_state": share_one_node,
        "srt.distributed.device_communicators.pynccl": leave_rccl_alone,
    },
    patches_for_builds={"srt.model_executor.model_runner": _vary_the_kv_cache},
)
