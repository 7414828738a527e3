"""Lets a stored dynamic graph serve a process's first input.

Dynamo specializes on the first sizes that it meets. Where that graph misses, and a build has left a hint that
some of them vary, we tell Dynamo so and have it trace again, as if it had met other sizes before.
"""

import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchext.graphs.key import Place
from torchext.keys.values import hash_of
from torchext.keys.withholding import Words
from torchext.needs import private
from torchext.store import Store

_tried: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by Dynamo's compile


class Sizes:
    """Each input's sizes and strides, with None for those that vary. A number is as a lone stride."""

    def __init__(self, inputs: Sequence[Any], names: Sequence[str], place: Place, words: Words) -> None:
        self._kind, self._inputs = place.hints, {}
        self._words = words
        tensors = []
        for name, value in zip(names, inputs, strict=False):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
                tensors.append((name, str(value.dtype), value.dim()))
                self._inputs[name] = [[*map(_fixed, value.shape)], [*map(_fixed, value.stride())]]
            elif isinstance(value, torch.SymInt) and not name.endswith(")") and ")[" not in name:
                self._inputs[name] = [[], [None]]
        self._prefix = hash_of([sorted(tensors), place.profiles[0].identity])[:32]

    def save(self, store: Store) -> list[tuple[str, str]]:
        """The kind and key of the hint, if anything varies."""
        if not _varying(self._inputs):
            return []
        hint = {self._words.withhold(name): sizes for name, sizes in self._inputs.items()}
        key = self._prefix + hash_of(hint)[:32]
        store.cache.put(self._kind, key, json.dumps(hint).encode())
        return [(self._kind, key)]

    def widen(self, store: Store) -> bool:
        """Applies the narrowest hint that fits and is new. If there is one, Dynamo must start again."""
        context = torch._guards.CompileContext.try_get()
        if context is None or not torch._dynamo.config.automatic_dynamic_shapes:
            return False
        tried = _tried.setdefault(context, set())
        hints = {
            key: self._read(store, key) for key in store.keys(self._kind, self._prefix) if key not in tried
        }
        if not (fitting := [key for key, hint in hints.items() if self._fits(hint)]):
            return False
        tried.add(key := min(fitting, key=lambda key: len(_varying(hints[key]))))
        pgo, tracer = private("_dynamo.pgo"), private("_dynamo.symbolic_convert").InstructionTranslator
        for name in {name for name, *_ in _varying(hints[key])}:
            size, stride = (
                tuple(pgo.auto_dynamic if each is None else pgo.auto_unset for each in part)
                for part in hints[key][name]
            )
            state = {"size": size, "stride": stride} if size else {"scalar": pgo.auto_dynamic}
            pgo.update_automatic_dynamic(tracer.current_tx(), name, pgo.FrameStateSizeEntry(**state))
        return True

    def _read(self, store: Store, key: str) -> dict[str, Any]:
        """With the dicts' keys that are withheld from its names."""
        live = {self._words.withhold(name): name for name in self._inputs}
        hint = json.loads(store.get(self._kind, key) or "{}")
        return {live.get(name, name): sizes for name, sizes in hint.items()}

    def _fits(self, hint: dict[str, Any]) -> bool:
        return _varying(hint) > _varying(self._inputs) and all(
            theirs == ours or (theirs is None and ours not in (0, 1))  # torch specializes those
            for name, (sizes, _) in self._inputs.items()
            for ours, theirs in zip(sizes, hint[name][0], strict=True)
        )


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def _varying(inputs: dict[str, Any]) -> set[tuple[Any, ...]]:
    found: set[tuple[Any, ...]] = set()
    for name, (sizes, strides) in inputs.items():
        found |= {(name, at) for at, size in enumerate(sizes) if size is None}
        found |= {(name,)} if None in sizes or None in strides else set()
    return found
