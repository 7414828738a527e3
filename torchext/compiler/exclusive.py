"""Brief changes to process-wide state, which our threads must make one at a time to undo them in order."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def exclusively() -> "threading.RLock":
    return _lock


@contextmanager
def quietly() -> Iterator[None]:
    """What Triton has to say about gfx950 is no news to a user of gfx942."""
    with exclusively(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
