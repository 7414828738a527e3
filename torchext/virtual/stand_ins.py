"""Streams, events and generators of the virtual GPU. torch's own would ask the runtime, or do not exist."""

from typing import Any

import torch

GUESSED_TIME = 1.0  # milliseconds, for everything that is timed


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


class Event(torch.Event):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, "cuda")  # type: ignore[no-any-return]

    def elapsed_time(self, end: "Event") -> float:
        return GUESSED_TIME

    def query(self) -> bool:
        return True

    record = wait = synchronize = nothing


class Stream(torch.Stream):  # type: ignore[misc]
    """Every stream is its device's default one."""

    cuda_stream = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if not identity:
            current = torch.accelerator.current_stream(device)
            identity = {name: getattr(current, name) for name in ("stream_id", "device_index", "device_type")}
        return super().__new__(cls, **identity)  # type: ignore[no-any-return]

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    synchronize = wait_stream = wait_event = nothing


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

    graphsafe_get_state = clone_state
    graphsafe_set_state = set_offset = nothing
