"""vLLM's imports make millions of objects that stay, and each full collection goes through all of them."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchext.patching import MissingHookPoint, Patches, require

_PATIENCE = 500  # in collections of the middle generation, of which vLLM's imports cause about 250
_PYTHONS_OWN = 1000  # 3.12 keeps a few hundred objects frozen by itself


def postpone_full_collection() -> None:
    """vLLM collects by itself before it loads a model, and before it serves.

    Young objects are collected as ever. The next full collection, whoever starts it, undoes this.
    """
    young, middle, before = gc.get_threshold()

    def restore(_phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            if (now := gc.get_threshold())[2] == _PATIENCE:
                gc.set_threshold(*now[:2], before)
            if gc.callbacks[-1] is restore:  # or Python would skip the next one
                gc.callbacks.pop()

    if 0 < before < _PATIENCE:
        gc.set_threshold(young, middle, _PATIENCE)
        gc.callbacks.append(restore)


def patch(patches: Patches) -> None:
    """Once `vllm.v1.worker.gpu_worker` has been imported. It collects several times to load a model."""
    with suppress(MissingHookPoint):
        worker = require(sys.modules["vllm.v1.worker.gpu_worker"], "Worker")
        patches.wrap(worker, "load_model", _collecting_only_new_objects())


@contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    if gc.get_freeze_count() > _PYTHONS_OWN:  # the program's, which must stay so
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
