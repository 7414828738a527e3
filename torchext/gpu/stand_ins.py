"""Streams, events, generators and graphs of the virtual GPU. torch's own would ask the runtime."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

GUESSED_TIME = 1.0  # milliseconds, for everything that is timed


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def refusal(name: str) -> NotImplementedError:
    return NotImplementedError(f"a virtual GPU has no {name}")


def refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(name)

    return refuse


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
    cuda_event = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, "cuda")  # type: ignore[no-any-return]

    def elapsed_time(self, end_event: "Event") -> float:
        return GUESSED_TIME

    def ipc_handle(self) -> bytes:
        return bytes(64)

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> "Event":
        return cls()

    def query(self) -> bool:
        return True

    record = wait = synchronize = nothing


class Stream(torch.Stream):  # type: ignore[misc]
    """Every stream is its device's default one, though a new one has a handle of its own."""

    cuda_stream: int
    priority: int
    _handles = itertools.count(1)

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if is_new := not identity:
            current = torch.accelerator.current_stream(device)
            identity = {name: getattr(current, name) for name in ("stream_id", "device_index", "device_type")}
        stream: Stream = super().__new__(cls, **identity)
        stream.cuda_stream, stream.priority = next(cls._handles) if is_new else 0, priority
        return stream

    @property
    def native_handle(self) -> int:
        return self.cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 1, -1  # as HIP's answer in csrc/gpu

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True

    synchronize = wait_stream = wait_event = nothing


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None, **identity: int) -> Any:
        stream = super().__new__(cls, device, **identity)
        stream.cuda_stream = stream_ptr
        return stream


class Graph:
    """What is captured runs once, and a replay calls only the hooks."""

    @functools.cached_property
    def _hooks(self) -> dict[str, Any]:
        return collections.defaultdict(collections.OrderedDict)

    def _register(self, moment: str, hook: Any, **_: Any) -> Any:
        handle = RemovableHandle(self._hooks[moment])
        self._hooks[moment][handle.id] = hook
        return handle

    def _reach(self, *moments: str) -> None:
        for hook in [hook for moment in moments for hook in self._hooks[moment].values()]:
            hook(self)

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._reach("capture_start")

    def capture_end(self) -> None:
        self._reach("capture_end", "post_instantiate")

    def replay(self) -> None:
        self._reach("replay_start", "replay_end")

    def raw_cuda_graph(self) -> int:
        return 0

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def pools(self) -> list[tuple[int, int]]:
        return [self.pool()]

    raw_cuda_graph_exec = raw_cuda_graph
    __init__ = instantiate = reset = capture_end_pre = capture_end_post = nothing
    register_generator_state = enable_debug_mode = debug_dump = nothing
    register_capture_start_hook = functools.partialmethod(_register, "capture_start")
    register_capture_end_hook = functools.partialmethod(_register, "capture_end")
    register_post_instantiate_hook = functools.partialmethod(_register, "post_instantiate")
    register_replay_start_hook = functools.partialmethod(_register, "replay_start")
    register_replay_end_hook = functools.partialmethod(_register, "replay_end")
    register_destroy_callback = retain_object = functools.partialmethod(_register, "never")


for _name in (
    *("begin_capture_to_if_node", "begin_capture_to_while_node", "end_capture_to_conditional_node"),
    *("set_conditional_handle_for_current_node", "get_currently_capturing_graph", "get_graph_data"),
):
    setattr(Graph, _name, staticmethod(refused(f"torch.cuda.CUDAGraph.{_name}")))


class AcceleratorGraph(Graph):
    __enter__ = Graph.capture_begin

    def __exit__(self, *_: Any) -> None:
        self.capture_end()


class Capture:
    default_capture_stream = None

    def __init__(self, cuda_graph: Graph, *args: Any, **kwargs: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *_: Any) -> None:
        self.cuda_graph.capture_end()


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
    philox_state = refused("torch.Generator.philox_state")
