"""Dynamo sets a flag for each of DDP's pieces, and an object's finalizer clears it.

On Python 3.14 the last piece's object can be collected while the next compiles, which then fails.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from torchext.patching import without_collections


def is_piece() -> bool:
    return bool(getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False))


@contextmanager
def as_whole_graph() -> Iterator[None]:
    context = torch._guards.TracingContext.try_get()
    with keeping_its_flag():
        context.fakify_first_call = False
        try:
            yield
        finally:
            context.fakify_first_call = True


def keeping_its_flag() -> AbstractContextManager[None]:
    return without_collections() if is_piece() else nullcontext()
