"""Patch group, for builds and the gate: the graphs that a source gives to stock Inductor."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torchext.graphs.inspection import graph_name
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

    patches.wrap(private("_inductor.compile_fx"), "compile_fx", lambda stock: nested(stock, is_stock=True))
    return nested(backend, is_stock=False)
