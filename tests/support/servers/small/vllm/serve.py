"""Each request launches a kernel over a KV cache of as many blocks as the first argument says."""

import asyncio
import json
import os
import re
import subprocess
import sys
import traceback

import amdsmi
import torch
import triton
import triton.language as tl
import uvicorn
from aiter.jit.core import norm

library = torch.library.Library("small", "DEF")
for schema in ("scale(Tensor! x) -> ()", "reduce(Tensor x) -> Tensor"):
    library.m.impl(library.define(schema), torch._C.DispatchKey.CUDA, lambda x: os.abort(), False)


@torch.library.custom_op("small::outer", mutates_args=())
def outer(x: torch.Tensor) -> torch.Tensor:
    torch.ops.small.scale(x)
    return torch.ops.small.reduce(x)


outer.register_fake(torch.empty_like)


@triton.jit
def gather(tensors, prompts, length, blocks):
    at = tl.arange(0, 64)
    tl.store(tensors[1] + at * prompts, tl.load(tensors[0] + at % blocks), mask=at < length)


def main():
    import vllm.compilation.decorators  # noqa: F401
    from torchext.processes import send
    from torchext.rehearsal import messages, variants
    from vllm.model_executor.models import registry

    registry._LazyRegisteredModel().inspect_model_cls()
    blocks = int(sys.argv[1])
    cache = torch.empty(blocks, 1 << 16, dtype=torch.uint8, device="cuda")
    out = outer(norm(torch.empty(1 << 16, dtype=torch.uint8, device="cuda")))
    send(messages.Serving())
    variants.vary_pool(cache, blocks)

    def answer(body):
        if body is None:
            return 200, {"data": [{"id": "small", "max_model_len": 64}]}
        if not blocks:
            traceback.print_exception(ValueError("no blocks"))
            print("\n".join(f"shutting down, {number}" for number in range(30)))
            os._exit(0)
        gather[(1,)]((cache, out), len(body["prompt"]), len(body["prompt"][0]), blocks)
        return (400, "no such option") if "bad_words" in body else (200, {})

    async def serve():
        await (server := uvicorn.Server(answer, host="0.0.0.0")).startup()
        gpus = amdsmi.amdsmi_get_processor_handles()
        gpu = amdsmi.amdsmi_get_gpu_asic_info(gpus[0])
        seen = {
            "amdsmi": [gpu["target_graphics_version"], gpu["device_id"], len(gpus)],
            "rocminfo": re.findall(r"(?:Name|Unit): +(\w+)", subprocess.check_output("rocminfo", text=True)),
            "variables": [os.environ["VLLM_ROCM_USE_AITER"], os.environ["NCCL_MIN_NCHANNELS"]],
            "host": server.servers[0].sockets[0].getsockname()[0],
        }
        print("seen", json.dumps(seen))
        await asyncio.Event().wait()

    asyncio.run(serve())
