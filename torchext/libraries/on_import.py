"""Waits for a program to import one of these libraries, and then patches it."""

import threading
from importlib import import_module
from typing import Any

from torchext._imports import when_imported
from torchext.lookup.role import GraphLog, Role
from torchext.patching import Patches

_patches = Patches()
_first = threading.Lock()  # SGLang may borrow operators from vLLM


def install_hooks(role: Role, log: GraphLog) -> None:
    def start_virtually(module: str) -> None:
        if _first.acquire(blocking=False):
            _ours(module).SERVER.install(_patches, role)

    when_imported("vllm.compilation.decorators", lambda: _ours("vllm.graphs").serve(_patches, role, log))
    when_imported("vllm.utils.jit_monitor", lambda: _ours("vllm.monitor").patch(_patches, role is Role.NODE))
    when_imported(
        "vllm.model_executor.models.registry", lambda: _ours("vllm.model_info").serve(_patches, role)
    )
    when_imported("vllm.v1.worker.gpu_worker", lambda: _ours("vllm.collector").patch(_patches))
    if role is not Role.NODE:
        when_imported("vllm", lambda: start_virtually("vllm.virtual"))
        when_imported("sglang", lambda: start_virtually("sglang"))
        when_imported("aiter.jit.core", lambda: _ours("aiter").patch(_patches), at_once=True)


def _ours(module: str) -> Any:
    return import_module(f"{__package__}.{module}")
