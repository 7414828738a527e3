"""Patch group, for builds and the gate: which graphs reach the backend, and which reach Inductor past it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchext import needs
from torchext._imports import when_imported
from torchext.graphs.inspection import graph_name
from torchext.hooks import default_backend, dynamo
from torchext.hooks.backend import Backend
from torchext.job.misses import Miss, Reason
from torchext.lookup.role import Role
from torchext.needs import private
from torchext.patching import MissingHookPoint, Patches

_thread = threading.local()


@contextmanager
def accounted_for() -> Iterator[None]:
    """Around the compile of a graph that has been looked up."""
    before, _thread.is_accounted_for = getattr(_thread, "is_accounted_for", False), True
    try:
        yield
    finally:
        _thread.is_accounted_for = before


def patch(patches: Patches, backend: Backend) -> Callable[..., Any]:
    """Returns `backend`. A graph that reaches Inductor by another way is a miss at the gate, or is noted."""

    def on_stock(name: str) -> None:
        if backend.role is Role.VERIFY:
            Miss("graph", name, Reason.LEFT_TO_INDUCTOR, "it is compiled with no look-up").count()
        else:
            with backend.log.watching():
                backend.log.refusals.append(f"the graph of {name} is not stored: it has a backend of its own")

    def watching(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def compile_fx(*args: Any, **kwargs: Any) -> Any:
            if not getattr(_thread, "is_accounted_for", False):
                on_stock(graph_name())
            with accounted_for():
                return original(*args, **kwargs)

        return compile_fx

    @functools.wraps(backend, updated=())
    def accounted(*args: Any, **kwargs: Any) -> Any:
        with accounted_for():
            return backend(*args, **kwargs)

    def join_inductor() -> None:
        patches.wrap(private("_inductor.compile_fx"), "compile_fx", watching)

    def join_dynamo() -> None:
        if backend.role is not Role.FORECAST:
            try:
                needs.FRAMES.check()
                dynamo.patch(patches, backend.role, backend.log)
            except MissingHookPoint as error:
                backend.log.traced(f"every frame: {error.message}")
                if backend.role is Role.VERIFY:
                    Miss("frame", "of any function", Reason.UNSTORABLE, error.message).count()

    default_backend.patch(patches)
    patches.on_undo(when_imported("torch._dynamo", join_dynamo))
    patches.on_undo(when_imported("torch._inductor.compile_fx", join_inductor))
    return accounted
