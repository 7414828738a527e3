"""Dynamo sets a flag for each of DDP's pieces, and an object's finalizer clears it.

On Python 3.14 the last piece's object can be collected while the next compiles, which then fails.
"""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def keeping_its_flag() -> Iterator[None]:
    context = torch._guards.TracingContext.try_get()
    with ExitStack() as stack:
        if getattr(context, "fakify_first_call", False) and gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield
