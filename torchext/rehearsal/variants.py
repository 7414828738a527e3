"""For a server's build: the variants of its Triton kernels that other requests or another node would take.

Triton compiles a kernel again where an integer is 1 or a multiple of 16, where a pointer is aligned, and
where its storage passes 2 GiB. No requests meet every combination, but a few show which arguments vary.
"""

import collections
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from torchext.gpu.properties import current_properties
from torchext.gpu.state import VirtualGpu
from torchext.hooks import triton_hook
from torchext.patching import Patches

_ALIGNED = 16
_SMALL = (1 << 31) - 1  # bytes
_MOST = 81  # variants of one launch, for one size of the pool

Launch = dict[str, Any]


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor."""

    dtype: Any
    is_aligned: bool
    size: int
    is_pools: bool

    @classmethod
    def to(cls, tensor: Any) -> "_Pointer":
        storage = tensor.untyped_storage()
        is_pools = storage.data_ptr() in _pool.storages
        size = storage.size() if is_pools else _SMALL + (storage.size() > _SMALL)
        return cls(tensor.dtype, tensor.data_ptr() % _ALIGNED == 0, size, is_pools)

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else 1

    def ptr_range(self) -> int:
        return self.size


@dataclass(frozen=True)
class _Pool:
    """A KV cache. It takes the memory that is left, so no two nodes agree on its size."""

    storages: frozenset[int] = frozenset()
    blocks: int = 0
    sizes: tuple[int, ...] = ()  # others that it may have, in blocks

    def holds(self, value: Any) -> bool:
        """Whether it points into the pool, counts its blocks or strides over them all."""
        if type(value) is int:  # a round count was fixed by the user, and divides much else
            return value > 0 and self.blocks % _ALIGNED**2 != 0 and value % self.blocks == 0
        return isinstance(value, _Pointer) and value.is_pools

    def resized(self, value: Any, blocks: int) -> Any:
        if isinstance(value, _Pointer):
            return replace(value, size=value.size * blocks // self.blocks)
        return value // self.blocks * blocks


_pool = _Pool()


def vary_pool(tensors: Any, blocks: int) -> None:
    """From now on, kernels are also recorded for pools just under and over 2 GiB, and as large as the GPU."""
    global _pool
    found = (each.untyped_storage() for each in tree_leaves(tensors) if isinstance(each, torch.Tensor))
    if storages := {each.data_ptr(): each.size() for each in found if each.size()}:
        border = blocks * _SMALL // max(storages.values())
        most = blocks * current_properties().total_memory // sum(storages.values())
        even = {size // _ALIGNED * _ALIGNED for size in (border - _ALIGNED, border + 2 * _ALIGNED, most)}
        sizes = (size + odd for size in sorted(even) if 1 < size <= most for odd in (0, 1))
        _pool = _Pool(frozenset(storages), blocks, tuple(sizes))


class _Kernel:
    def __init__(self, function: Any) -> None:
        self._name, self._names = function.__name__, function.arg_names
        self._free = {each.name for each in function.params if not each.is_constexpr}
        self._specialised = self._free - {each.name for each in function.params if each.do_not_specialize}
        self._twin = twin = copy.copy(function)  # with a cache of its own, which holds no machine code
        twin.device_caches, twin.pre_run_hooks = collections.defaultdict(twin.create_binder), []
        self._first: dict[str, Launch] = {}  # by its constants and types
        self._launches: dict[str, Launch] = {}  # by all that Triton tells apart
        self._steps: dict[str, int] = {}  # for each integer that varies, what its values are multiples of
        self._pointers: dict[str, set[_Pointer]] = {}  # for each pointer that varies, those that were met
        self._pasts: dict[str, int] = {}  # a hash of each argument's values, the same for two that are tied

    def note(self, args: tuple[Any, ...], kwargs: Launch) -> None:
        given = _flattened(dict(zip(self._names, args, strict=False)) | kwargs)
        launch = {name: _Pointer.to(it) if isinstance(it, torch.Tensor) else it for name, it in given.items()}
        fixed = repr([self._fixed(name, value) for name, value in launch.items()])
        first, before = self._first.setdefault(fixed, launch), self._choices()
        open_ones = {
            name: value
            for name, value in launch.items()
            if isinstance(value, _Pointer) or (type(value) is int and name in self._specialised)
        }
        for name, value in open_ones.items():
            self._pasts[name] = hash((self._pasts.get(name), value))
            if value == first[name] or _pool.holds(value) or _pool.holds(first[name]):
                continue
            if type(value) is int:
                self._steps[name] = math.gcd(self._steps.get(name, 0), value, first[name])
            elif isinstance(value, _Pointer):
                self._pointers.setdefault(name, set()).update([value, first[name]])
        key = repr([fixed, *map(_kind, open_ones.values())])
        new = [] if key in self._launches else [launch]
        self._launches[key] = launch
        for each in new if self._choices() == before else self._launches.values():
            for variant in self._variants(each):
                self.record(**_nested(variant))

    def record(self, *args: Any, **kwargs: Any) -> None:
        with triton_hook.active().recording_only():  # type: ignore[union-attr]
            _run(self._twin, *args, grid=None, warmup=True, **kwargs)

    def _fixed(self, name: str, value: Any) -> Any:
        return name, value.dtype if isinstance(value, _Pointer) else type(
            value
        ) if name in self._free else value

    def _choices(self) -> dict[tuple[str, ...], set[Any]]:
        """The values to try, for each set of arguments that have always been equal."""
        values: dict[str, set[Any]] = {name: set(kinds) for name, kinds in self._pointers.items()}
        for name, step in self._steps.items():
            values[name] = {_ALIGNED, *[1] * (step == 1), *[_ALIGNED + 1] * (step % _ALIGNED != 0)}
        return {
            tuple(other for other in values if self._pasts[other] == self._pasts[name]): values[name]
            for name in values
        }

    def _variants(self, launch: Launch) -> Iterator[Launch]:
        choices = [
            [dict.fromkeys(names, each) for each in values if _is_like(each, launch.get(names[0]))] or [{}]
            for names, values in self._choices().items()
        ]
        if math.prod(map(len, choices)) > _MOST:
            VirtualGpu.current.note(
                f"{self._name} has too many variants, so only those that were met are prebuilt"
            )
            choices = []
        pools = {name: value for name, value in launch.items() if _pool.holds(value)}
        if constants := {name for name in pools.keys() - self._free if type(pools[name]) is int}:
            VirtualGpu.current.note(f"{self._name} is compiled for one size of KV cache, so fix that size")
        sizes = [
            {name: _pool.resized(pools[name], size) for name in pools.keys() - constants}
            for size in _pool.sizes
        ]
        for changes in itertools.product(*choices, [{}, *filter(None, sizes)]):
            yield launch | {name: value for change in changes for name, value in change.items()}


def _flattened(given: Launch) -> Launch:
    """Each tensor of a tuple is specialised by itself."""
    flat: Launch = {}
    for name, value in given.items():
        is_tensors = type(value) is tuple and value and all(isinstance(each, torch.Tensor) for each in value)
        flat |= {f"{name}.{at}": each for at, each in enumerate(value)} if is_tensors else {name: value}
    return flat


def _nested(flat: Launch) -> Launch:
    given: Launch = {}
    for path, value in flat.items():
        name, is_part, _ = path.partition(".")
        given[name] = (*given.get(name, ()), value) if is_part else value
    return given


def _kind(value: Any) -> Any:
    return (value == 1, value % _ALIGNED == 0, _pool.holds(value)) if type(value) is int else value


def _is_like(choice: Any, value: Any) -> bool:
    return type(choice) is type(value) and getattr(choice, "dtype", None) == getattr(value, "dtype", None)


class _Unbuilt:
    """A kernel that is only warmed up is left to the build's pool, unless the program looks into it."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build

    def __getattr__(self, name: str) -> Any:
        return getattr(self._build(), name)


_run = JITFunction.run


def record(patches: Patches) -> None:
    kernels: dict[int, tuple[Any, _Kernel]] = {}  # a function's own hash is its source's

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if id(function) not in kernels:
            kernels[id(function)] = function, _Kernel(function)
        _, kernel = kernels[id(function)]
        call = functools.partial(_run, function, *args, grid=grid, warmup=warmup, **kwargs)
        if warmup:
            kernel.record(*args, **kwargs)
            return _Unbuilt(call)
        compiled = call()
        kernel.note(args, kwargs)
        return compiled

    patches.set(JITFunction, "run", run)
