"""What a source turns into inside a worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of one call


@dataclass(frozen=True)
class Model:
    """A module or a function on the GPU, with the inputs that it is called on."""

    call: Any
    input_sets: list[Inputs]
    optimizer: Any = None
    # Runs in place of one call of the compiled model, given that and the inputs.
    driver: Callable[[Any, Inputs], None] | None = None
    ranges: Callable[[], Iterator[Inputs]] | None = None  # makes the inputs of every other size that may come
