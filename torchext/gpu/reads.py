"""Notes on the values that a program read from a virtual GPU, and which of them a report spells out."""

from collections.abc import Sequence
from traceback import FrameSummary

_STEERING = "depends on a tensor's values; only the path for zeros is prebuilt"
_PASSING = "got zeros for a tensor's floats, outside compiled code"


def note_on_read(place: str, stack: Sequence[FrameSummary], gives_floats: bool) -> str:
    """Conditions, integers and shapes choose what runs, and a graph may hold what a compiled call reads."""
    is_compiled = any(frame.name == "compile_wrapper" for frame in stack)
    is_saved = any(frame.filename.endswith("/torch/serialization.py") for frame in stack)  # it reads bytes
    return f"{place} {_PASSING if (gives_floats or is_saved) and not is_compiled else _STEERING}"


def is_read(note: str) -> bool:
    return _STEERING in note or _PASSING in note


def folded(notes: Sequence[str]) -> list[str]:
    """With a count in place of the reads that logs and checkpoints make."""
    shown = [note for note in notes if _PASSING not in note]
    if count := len(notes) - len(shown):
        lines = f"{count} line{'s' * (count > 1)}"
        shown.append(f"{lines} {_PASSING}, as logs and checkpoints do; --json says where")
    return shown
