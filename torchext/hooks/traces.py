"""Dynamo's own traces: fewer garbage collections, and a count of the time that frames would have saved."""

import functools
import gc
import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchext import needs
from torchext.job import stats
from torchext.lookup.role import GraphLog, Role
from torchext.needs import private
from torchext.patching import MissingHookPoint, Patches
from torchext.store import Store
from torchext.store.entry import FRAMES, form_of

_THRESHOLDS = (200_000, 100, 1000)


def collect_seldom(patches: Patches) -> None:
    """The compiler's import and a trace make many objects that last, so most collections find nothing.

    The trace also stays young, so the collection with which Dynamo ends it frees the inputs that it held.
    """
    if not needs.TRACES.is_available():
        return
    patches.wrap(private("_dynamo.eval_frame"), "_optimize", _seldom())
    patches.wrap(private("_dynamo.convert_frame"), "_compile", _seldom())


@contextmanager
def _seldom() -> Iterator[None]:
    before = gc.get_threshold()
    if is_raised := 0 < before[0] < _THRESHOLDS[0]:
        gc.set_threshold(*_THRESHOLDS)
    raised = gc.get_threshold()
    try:
        yield
    finally:
        if is_raised:  # what others have set meanwhile stays
            now = gc.get_threshold()
            gc.set_threshold(*(before[at] if each == raised[at] else each for at, each in enumerate(now)))


def count_needless(patches: Patches, store: Store) -> None:
    """A trace counts if its frame's key is in the store and it compiled nothing. No guard is checked."""

    def counting(original: Any) -> Any:
        @functools.wraps(original)
        def _compile(*args: Any, **kwargs: Any) -> Any:
            started, compiled = _time_outside_backends(), stats.seconds_of_compiles()
            result = original(*args, **kwargs)
            seconds = _time_outside_backends() - started
            if result.guarded_code and stats.seconds_of_compiles() == compiled and has_frames():
                from torchext.hooks.dynamo import frame_of

                call = inspect.signature(original).bind(*args, **kwargs).arguments
                if (frame := frame_of(call, Role.NODE, GraphLog())) and frame.is_stored():
                    stats.count_needless_trace(seconds)
            return result

        return _compile

    @functools.cache
    def has_frames() -> bool:
        with suppress(MissingHookPoint):
            if FRAMES in map(form_of, store.kinds()):
                needs.FRAMES.check()
                return True
        return False

    patches.wrap(private("_dynamo.convert_frame"), "_compile", counting)


def _time_outside_backends() -> float:
    """A frame's graphs must be loaded too."""
    spent = private("_dynamo.utils").compilation_time_metrics
    return time.monotonic() - float(sum(spent.get("OutputGraph.call_user_compiler", ())))
