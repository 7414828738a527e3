"""Dynamo's compile of a frame goes to our look-up."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from torchext.frames.recording import Recording
from torchext.hooks import triton_hook
from torchext.hooks.backend import Backend, inductor_settings
from torchext.inductor import fleet, imports
from torchext.lookup.frame import Frame
from torchext.lookup.role import GraphLog, Role
from torchext.needs import private
from torchext.patching import Patches


def patch(patches: Patches, role: Role, log: GraphLog) -> None:
    convert = private("_dynamo.convert_frame")

    def serving(original: Any) -> Any:
        signature = inspect.signature(original)

        def _compile(*args: Any, **kwargs: Any) -> Any:
            def trace() -> Any:
                imports.for_a_trace()
                return original(*args, **kwargs)

            call = signature.bind(*args, **kwargs).arguments
            if Recording.current:
                Recording.current.reads.refusal = "another function was compiled while it was traced"
                return trace()
            return frame.look_up(trace) if (frame := frame_of(call, role, log)) else trace()

        return _compile

    patches.wrap(convert, "_compile", serving)


def frame_of(call: Mapping[str, Any], role: Role, log: GraphLog) -> Frame | None:
    """None if this compile is not one for the store."""
    server, settings = triton_hook.active(), _settings(call)
    is_ours = str(call["globals"].get("__name__")).startswith("torchext.")  # no node has those
    is_replaced = role is Role.NODE and Backend.replacement
    if not (server and settings and fleet.is_rocm_node()) or is_replaced or is_ours:
        return None
    return Frame(call, *settings, server, role, log)


def _settings(call: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Inductor's, and the call's own. None for another backend, or where a tool takes part in the trace."""
    convert, hooks = private("_dynamo.convert_frame"), call["hooks"]
    tools = (
        call["export"],
        call.get("package"),
        hooks.guard_filter_fn,
        hooks.guard_export_fn,
        convert._bytecode_hooks,
    )
    if any(tools) or convert.get_compile_pg() or torch._dynamo.config.error_on_recompile:
        return None
    if convert.exceeds_recompile_limit(call["cache_size"], call["compile_id"])[0]:
        return None
    backend = convert.innermost_backend(call["compiler_fn"])
    more = {"fullgraph": call["one_graph"], "error_on_graph_break": convert._get_error_on_graph_break()}
    if ddp := getattr(getattr(backend, "__self__", None), "bucket_bytes_cap", None):
        backend, more["DDP's bucket"] = convert.innermost_backend(backend.__self__.backend_compile_fn), ddp
    config = inductor_settings(backend)
    return None if config is None else (config, more)
