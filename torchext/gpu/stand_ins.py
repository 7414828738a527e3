"""Streams, events, generators and graphs of the virtual GPU. torch's own would ask the runtime."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

GUESSED_TIME = 1.0  # milliseconds, for everything that is timed


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Between two graphs Dynamo compiles every Python frame that it meets, and would compile ours.

    `torch.compiler.disable` would import Dynamo, which reads variables that a program may be about to set.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return leave_untraced(call)


def leave_untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo still follows a call of it from a frame that it is tracing."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2)
    )
    return function


class Event(torch.Event):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, "cuda")  # type: ignore[no-any-return]

    def elapsed_time(self, end: "Event") -> float:
        return GUESSED_TIME

    def query(self) -> bool:
        return True

    record = wait = synchronize = nothing


class Stream(torch.Stream):  # type: ignore[misc]
    """Every stream is its device's default one, though a new one has a handle of its own."""

    cuda_stream: int
    _handles = itertools.count(1)

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if is_new := not identity:
            current = torch.accelerator.current_stream(device)
            identity = {name: getattr(current, name) for name in ("stream_id", "device_index", "device_type")}
        stream: Stream = super().__new__(cls, **identity)
        stream.cuda_stream = next(cls._handles) if is_new else 0
        return stream

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    synchronize = wait_stream = wait_event = nothing


class Graph:
    """What is captured runs once, and a replay does nothing."""

    __init__ = capture_begin = capture_end = instantiate = replay = reset = nothing
    register_generator_state = enable_debug_mode = nothing

    def raw_cuda_graph_exec(self) -> int:
        return 0

    def pool(self) -> tuple[int, int]:
        return 0, 1


class Capture(contextlib.nullcontext[None]):
    __init__ = nothing
    enter_result = default_capture_stream = None


class Generator(torch.Generator):  # type: ignore[misc]
    """Holds a seed and never draws. Graphs that recompute a random operator take one as an input."""

    device: Any = None

    @classmethod
    def on(cls, index: int) -> "Generator":
        generator = cls()
        generator.device = torch.device("cuda", index)
        return generator

    def clone_state(self) -> "Generator":
        return self.on(self.device.index)

    def get_offset(self) -> int:
        return 0

    def get_state(self) -> Any:
        return torch.zeros(16, dtype=torch.uint8, device="cpu")  # Philox's seed and offset

    def set_state(self, state: Any) -> "Generator":
        return self

    graphsafe_get_state = clone_state
    graphsafe_set_state = set_offset = nothing
