"""Short accounts of a worker's exceptions."""

import os
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchext.errors import Explained

_MESSAGE_LINES = 4
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_MACHINERY = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "triton"))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then the exceptions that Dynamo and Inductor wrapped in it."""
    while error is not None:
        yield error
        is_dynamos = type(error).__name__ in ("TorchRuntimeError", "FakeTensorObservedException")
        hidden = error.__context__ if is_dynamos else None
        error = getattr(error, "inner_exception", None) or error.__cause__ or hidden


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
    cause = links[-1]
    text = [line[:300] for line in f"{type(cause).__name__}: {cause}".splitlines() if line.strip()]
    frames = traceback.extract_tb(cause.__traceback__)
    # Dynamo interprets the model instead of running it, and keeps the model's stack apart.
    stacks = [*(getattr(link, "real_stack", None) or [] for link in links), frames]
    innermost = next((stack[-1] for stack in stacks if stack), None)
    frame = next(filter(None, map(user_frame, stacks)), innermost)
    where = [f"at {frame.filename}:{frame.lineno}: {frame.line}"] if frame else []
    return [*text[:_MESSAGE_LINES], *where]
