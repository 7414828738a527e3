"""Patch: a strict miss that ends the program shows the program's frames, and not the compiler's."""

import sys
from types import TracebackType
from typing import Any

from torchext.errors import StrictMiss
from torchext.patching import Patches

_COMPILERS = ("torch", "triton", "torchext", "contextlib")


def patch(patches: Patches) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        if isinstance(error, StrictMiss):
            trace = error.with_traceback(_programs(trace)).__traceback__
        return previous(kind, error, trace)

    def undo() -> None:
        if sys.excepthook is hook:  # torch.distributed may have put its own on top
            sys.excepthook = previous

    sys.excepthook = hook
    patches.on_undo(undo)


def _programs(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    for each in reversed(entries):
        if str(each.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _COMPILERS:
            trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace
