"""What passes between a build and its workers. Reading these needs no torch."""

from dataclasses import dataclass
from typing import Any

from torchext.compiler.codegen import Codegen
from torchext.compiler.recipe import Recipe
from torchext.store import Store


@dataclass(frozen=True)
class BuildJob:
    function: str  # "module:name", called with the payload and a Dynamo backend
    payload: Any
    store: Store
    codegen: Codegen


@dataclass(frozen=True)
class Candidates:
    """The configs of one kernel, among which a node picks."""

    recipes: tuple[Recipe, ...]
    fallback: tuple[Recipe, ...] = ()  # compiled only if none of the others fits the GPU
    required: bool = True  # the model cannot run unless one of them does
    built: bool = False  # by the worker, just now


@dataclass(frozen=True)
class Traced:
    """A worker's result."""

    graphs: tuple[tuple[str, str], ...]  # kind and key of each entry in the cache
    notes: tuple[str, ...]
