"""Short accounts of a worker's exceptions."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchext.errors import Explained

_MESSAGE_LINES = 4
# Dynamo buries an operator's own complaint in an account of its arguments.
_OPERATOR_FAILED = re.compile(r"failed to run FX node with fake tensors: .*?\): got (.*)")
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_MACHINERY = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "triton"))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then the exceptions that Dynamo and Inductor wrapped in it."""
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__


def explained_cause(error: BaseException) -> Explained | None:
    return next((link for link in _chain(error) if isinstance(link, Explained)), None)


def user_frame(frames: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The innermost frame outside torch, Triton, torchext, generated code and Python's own library."""
    library = sysconfig.get_path("stdlib")
    ours = (_PACKAGE, os.environ.get("TORCHINDUCTOR_CACHE_DIR", _PACKAGE))
    for frame in reversed(frames):
        name = frame.filename
        is_python = name.startswith(("<", library)) and "-packages" not in name
        if not (is_python or name.startswith(ours) or any(part in name for part in _MACHINERY)):
            return frame
    return None


def describe(error: BaseException) -> list[str]:
    """What was raised, and where in the user's code."""
    links = list(_chain(error))
    cause = next((link for link in links if not type(link).__module__.startswith("torch.")), links[-1])
    said = match[1] if (match := _OPERATOR_FAILED.search(str(cause))) else f"{type(cause).__name__}: {cause}"
    text = [line[:300] for line in said.splitlines() if line.strip()]
    frames = traceback.extract_tb(cause.__traceback__)
    # Dynamo interprets the model instead of running it, and keeps the model's stack apart.
    stacks = [*(getattr(link, "real_stack", None) or [] for link in links), frames]
    innermost = next((stack[-1] for stack in stacks if stack), None)
    frame = next(filter(None, map(user_frame, stacks)), innermost)
    where = [f"at {frame.filename}:{frame.lineno}: {frame.line}"] if frame else []
    return [*text[:_MESSAGE_LINES], *where]
