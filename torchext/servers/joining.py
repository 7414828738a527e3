"""Waits for a program to import a server, and then patches it."""

import threading
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from torchext._imports import when_imported
from torchext.inductor.role import Role
from torchext.patching import Patches

if TYPE_CHECKING:
    from torchext.inductor.outcome import GraphLog

_patches = Patches()
_first = threading.Lock()  # SGLang may borrow operators from vLLM


def join(role: Role, log: "GraphLog | None" = None) -> None:
    def serve_vllms_graphs() -> None:
        from torchext.inductor.outcome import GraphLog
        from torchext.servers.vllm import graphs

        graphs.serve(_patches, role, log or GraphLog())

    def inform_vllms_monitor() -> None:
        from torchext.servers.vllm import monitor

        monitor.patch(_patches, role is Role.NODE)

    def start_virtually(module: str) -> None:
        if _first.acquire(blocking=False):
            import_module(f"{__package__}.{module}").SERVER.join(_patches, role)

    when_imported("vllm.compilation.decorators", serve_vllms_graphs)
    when_imported("vllm.utils.jit_monitor", inform_vllms_monitor)
    if role is not Role.NODE:
        when_imported("vllm", partial(start_virtually, "vllm.virtual"))
        when_imported("sglang", partial(start_virtually, "sglang"))
        when_imported("aiter.jit.core", lambda: import_module(f"{__package__}.aiter").join(_patches))
