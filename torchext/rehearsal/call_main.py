"""The program of a `Call`: it becomes a virtual GPU, runs one function, and tells what came of it."""

import faulthandler
import gc
import os
import pickle
import resource
import sys
import traceback
from typing import Any, NoReturn

from torchext.errors import BuildError, Explained, UnsupportedError
from torchext.gpu.failures import describe, explained_cause
from torchext.gpu.state import VirtualGpu
from torchext.patching import SUPPORTED
from torchext.processes import send
from torchext.processes.child import portable
from torchext.rehearsal import agent, messages
from torchext.targets.installed import triton_root

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compiler keeps most of what it makes


def main() -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    answer: Any
    try:
        _become_a_gpu()
        answer = messages.Returned(pickle.loads(messages.assignment().function or b"")())
    except BaseException as error:
        traceback.print_exc()
        message = f"{VirtualGpu.current.label} failed on the virtual {VirtualGpu.current.profile.name}"
        answer = portable(explained_cause(error) or BuildError(message, evidence=describe(error)))
    for each in (
        *map(messages.Note, VirtualGpu.current.notes),
        messages.Peak(VirtualGpu.current.peak),
        answer,
    ):
        send(each)
    sys.stdout.flush()
    os._exit(isinstance(answer, Explained))


def _become_a_gpu() -> None:
    gc.disable()  # importing torch makes millions of objects and almost no garbage
    try:
        agent.start()
        triton_root()  # says what to install if there is none
        from torch._inductor import compile_fx  # noqa: F401
    except Exception as error:
        message = f"cannot set up a virtual {VirtualGpu.current.profile.name} for {VirtualGpu.current.label}"
        if isinstance(error, Explained):
            raise UnsupportedError(
                message, evidence=[error.message, *error.evidence], hint=error.hint
            ) from None
        raise UnsupportedError(message, evidence=describe(error), hint=SUPPORTED) from None
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    gc.enable()
