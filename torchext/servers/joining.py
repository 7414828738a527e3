"""Waits for a program to import a server, and then patches it."""

from typing import TYPE_CHECKING

from torchext._imports import when_imported
from torchext.inductor.role import Role
from torchext.patching import Patches

if TYPE_CHECKING:
    from torchext.inductor.outcome import GraphLog

_patches = Patches()


def join(role: Role, log: "GraphLog | None" = None) -> None:
    def serve_vllms_graphs() -> None:
        from torchext.inductor.outcome import GraphLog
        from torchext.servers.vllm import graphs

        graphs.serve(_patches, role, log or GraphLog())

    def inform_vllms_monitor() -> None:
        from torchext.servers.vllm import monitor

        monitor.patch(_patches, role is Role.NODE)

    def start_vllm_virtually() -> None:
        from torchext.servers.vllm import virtual

        virtual.join(_patches, role)

    def stop_aiter_short() -> None:
        from torchext.servers import aiter

        aiter.join(_patches)

    when_imported("vllm.compilation.decorators", serve_vllms_graphs)
    when_imported("vllm.utils.jit_monitor", inform_vllms_monitor)
    if role is not Role.NODE:
        when_imported("vllm", start_vllm_virtually)
        when_imported("aiter.jit.core", stop_aiter_short)
