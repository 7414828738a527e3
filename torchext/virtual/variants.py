"""For a server's build: the variants of its Triton kernels that other requests or another KV cache would take.

Triton compiles a kernel again where an integer is 1 or a multiple of 16, where a pointer is aligned, and where
its storage passes 2 GiB. No set of requests meets every combination, but a few show which arguments vary.
"""

import collections
import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from torchext.patching import Patches
from torchext.serving import hook
from torchext.virtual.properties import current_properties
from torchext.virtual.worker import Worker

_ALIGNED = 16
_SMALL = (1 << 31) - 1  # bytes
_MOST = 64  # variants of a kernel with the same constants, for one size of the KV cache


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor."""

    dtype: Any
    offset: int
    size: int

    @classmethod
    def to(cls, tensor: Any) -> "_Pointer":
        is_small = tensor.untyped_storage().size() <= _SMALL
        return cls(tensor.dtype, int(tensor.data_ptr() % _ALIGNED != 0), _SMALL + (not is_small))

    def data_ptr(self) -> int:
        return self.offset

    def ptr_range(self) -> int:
        return self.size


@dataclass
class _Pool:
    """The KV cache. It takes the memory that is left, so no two nodes agree on its size."""

    storages: set[int] = field(default_factory=set)
    blocks: int = 0
    sizes: list[int] = field(default_factory=list)  # others that it may have, in blocks


_pool = _Pool()


def vary_pool(tensors: Any, blocks: int) -> None:
    found = (each.untyped_storage() for each in tree_leaves(tensors) if isinstance(each, torch.Tensor))
    storages = {each.data_ptr(): each.size() for each in found if each.size()}
    if storages:
        border = blocks * _SMALL // max(storages.values())
        most = blocks * current_properties().total_memory // sum(storages.values())
        even = {size // _ALIGNED * _ALIGNED for size in (border - _ALIGNED, border + 2 * _ALIGNED, most)}
        _pool.storages, _pool.blocks = set(storages), blocks
        _pool.sizes = sorted(size + odd for size in even for odd in (0, 1) if 1 < size <= most)


class _Kernel:
    def __init__(self, function: Any) -> None:
        self._name, self._parameters = function.__name__, {each.name: each for each in function.params}
        self._twin = twin = copy.copy(function)  # has a cache of its own, since nothing is built for it here
        twin.device_caches, twin.pre_run_hooks = collections.defaultdict(twin.create_binder), []
        self._first: dict[str, dict[str, Any]] = {}  # a launch, by its constants
        self._launches: dict[str, dict[str, Any]] = {}  # by all that Triton tells apart
        self._steps: dict[str, int] = {}  # of the integers that vary: what all their values are multiples of
        self._pointers: dict[str, set[_Pointer]] = {}  # of those that vary: the kinds that were met

    def note(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        numbers = {name: value for name, value in given.items() if self._is_number(name, value)}
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        launch = given | {name: self._pointer(tensor) for name, tensor in tensors.items()}
        constants = repr(
            [
                (name, value.dtype if name in tensors else type(value) if self._is_free(name) else value)
                for name, value in given.items()
            ]
        )
        first, before = self._first.setdefault(constants, launch), self._choices()
        for name, value in numbers.items():
            if value != first[name] and not (_is_pools(value) or _is_pools(first[name])):
                self._steps[name] = math.gcd(self._steps.get(name, 0), value, first[name])
        for name in tensors:
            if launch[name] != first[name] and _Pointer is type(launch[name]) is type(first[name]):
                self._pointers.setdefault(name, set()).update([launch[name], first[name]])
        kinds = [(value == 1, value % _ALIGNED == 0, _is_pools(value)) for value in numbers.values()]
        is_new = (key := repr([constants, kinds, [launch[name] for name in tensors]])) not in self._launches
        self._launches[key] = launch
        for each in self._launches.values() if self._choices() != before else [launch] * is_new:
            for variant in self._variants(each):
                self._record(variant)

    def _is_free(self, name: str) -> bool:
        return name in self._parameters and not self._parameters[name].is_constexpr

    def _is_number(self, name: str, value: Any) -> bool:
        return type(value) is int and self._is_free(name)

    @staticmethod
    def _pointer(tensor: Any) -> Any:
        storage, pointer = tensor.untyped_storage(), _Pointer.to(tensor)
        return (
            _PoolPointer(pointer.dtype, pointer.offset, storage.size())
            if storage.data_ptr() in _pool.storages
            else pointer
        )

    def _choices(self) -> dict[str, list[Any]]:
        numbers = {
            name: [_ALIGNED, *[1] * (step == 1), *[_ALIGNED + 1] * bool(step % _ALIGNED)]
            for name, step in self._steps.items()
            if not self._parameters[name].do_not_specialize
        }
        return numbers | {name: sorted(kinds, key=repr) for name, kinds in self._pointers.items()}

    def _variants(self, launch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        choices = {
            name: [each for each in values if _is_like(each, launch.get(name))] or [launch[name]]
            for name, values in self._choices().items()
            if name in launch
        }
        if math.prod(map(len, choices.values())) > _MOST:
            Worker.current.note(
                f"{self._name} has too many variants; only those that requests met are prebuilt"
            )
            choices = {}
        for name, value in launch.items():
            if _is_pools(value) and not self._is_free(name):
                Worker.current.note(
                    f"{self._name} is compiled for one size of KV cache; fix that size in the command"
                )
        for blocks, values in itertools.product([None, *_pool.sizes], itertools.product(*choices.values())):
            sized = {
                name: _resized(value, blocks)
                for name, value in launch.items()
                if blocks and self._is_free(name)
            }
            yield launch | sized | dict(zip(choices, values, strict=True))

    def _record(self, variant: dict[str, Any]) -> None:
        with hook.active().recording_only():  # type: ignore[union-attr]
            _run(self._twin, grid=None, warmup=True, **variant)


class _PoolPointer(_Pointer):
    pass


def _is_like(choice: Any, value: Any) -> bool:
    return type(choice) is type(value) and getattr(choice, "dtype", None) == getattr(value, "dtype", None)


def _is_pools(value: Any) -> bool:
    """Whether it is a count of the KV cache's blocks, or a stride over them all."""
    return type(value) is int and value > 0 and _pool.blocks % _ALIGNED**2 != 0 and value % _pool.blocks == 0


def _resized(value: Any, blocks: int) -> Any:
    if isinstance(value, _PoolPointer):
        return _Pointer(value.dtype, value.offset, value.size * blocks // _pool.blocks)
    return value // _pool.blocks * blocks if _is_pools(value) else value


_run = JITFunction.run


def record(patches: Patches) -> None:
    kernels: dict[int, tuple[Any, _Kernel]] = {}

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = _run(function, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            if id(function) not in kernels:
                kernels[id(function)] = function, _Kernel(function)
            kernels[id(function)][1].note(args, kwargs)
        return compiled

    patches.set(JITFunction, "run", run)
