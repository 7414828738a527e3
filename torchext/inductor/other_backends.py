"""Patch group, for builds and the gate: which graphs reach the backend, and which reach Inductor past it."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torchext._imports import when_imported
from torchext.graphs.inspection import graph_name
from torchext.inductor import stock
from torchext.needs import private
from torchext.patching import Patches


def patch(
    patches: Patches, backend: Callable[..., Any], on_stock: Callable[[str], None]
) -> Callable[..., Any]:
    """Returns `backend`. `on_stock` gets the name of each graph that reaches Inductor by another way."""
    depth = threading.local()

    def nested(function: Callable[..., Any], is_stock: bool) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            outer = getattr(depth, "count", 0)
            if is_stock and not outer:
                on_stock(graph_name())
            depth.count = outer + 1
            try:
                return function(*args, **kwargs)
            finally:
                depth.count = outer

        return call

    def join_inductor() -> None:
        patches.wrap(private("_inductor.compile_fx"), "compile_fx", lambda own: nested(own, is_stock=True))

    stock.patch(patches)
    patches.on_undo(when_imported("torch._inductor.compile_fx", join_inductor))
    return nested(backend, is_stock=False)
