"""Inductor's compile of one half of a graph, after AOTAutograd, with our stage in place of its cache.

All of the user's Python has run by then, so this serves the graphs whose key cannot tell what that does.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from torchext.graphs.key import pickler_class
from torchext.inductor.whole import OnHalf, T, loading
from torchext.needs import private
from torchext.patching import Patches

_lock = threading.RLock()  # each device's backward is compiled in a thread of its own


@dataclass
class Half:
    gm: Any
    inputs: Sequence[Any]
    checked: Sequence[int]  # the inputs whose alignment is checked at each call
    settings: Mapping[str, Any]
    compile_it: Callable[[], Any]

    @property
    def is_backward(self) -> bool:
        return bool(self.settings.get("is_backward"))

    def describe(self, index: int | None, make_key: Callable[[Any, Any], T]) -> T:
        """As for a whole graph."""
        codecache = private("_inductor.codecache")
        codecache.FxGraphCache._check_can_cache(self.gm)
        with Patches() as patches:
            patches.set(codecache.CacheBase, "get_system", staticmethod(dict))
            details = codecache.FxGraphHashDetails(self.gm, self.inputs, self.settings, self.checked)
        return make_key(details, pickler_class(codecache.FxGraphCachePickler, index)(self.gm))

    def load(self, graph: Any) -> Any:
        constants = private("_inductor.output_code").CompiledFxGraphConstantsWithGm(self.gm).unwrap(graph)
        constants |= {name: attrgetter(name)(self.gm) for name in graph.torchbind_constants}
        with loading():
            graph.after_deserialization(SimpleNamespace(unwrap=lambda _: constants))
        return graph

    def compile(self, on_half: OnHalf) -> tuple[Any, Any]:
        """Its function is also the result to store."""
        return (graph := on_half(self.gm, self.is_backward, self.compile_it)), graph


@contextmanager
def serving(serve: Callable[[Half], Any]) -> Iterator[None]:
    """The next graph that Inductor would compile goes to `serve`."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def fx_codegen_and_compile(gm: Any, inputs: Any, checked: Any, **settings: Any) -> Any:
            if threading.get_ident() != thread:
                return original(gm, inputs, checked, **settings)
            patches.undo()
            return serve(
                Half(gm, inputs, checked, settings, lambda: original(gm, inputs, checked, **settings))
            )

        return fx_codegen_and_compile

    thread = threading.get_ident()
    # With this setting Inductor leaves its own cache out, which would hide the graph from a recording.
    with _lock, private("_functorch.config").patch(bundled_autograd_cache=True), Patches() as patches:
        patches.wrap(private("_inductor.compile_fx"), "fx_codegen_and_compile", wrap)
        yield
