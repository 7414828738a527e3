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
from torchext.keys.sizes import Hint, Signature, varying
from torchext.keys.values import hash_of
from torchext.keys.withholding import Words
from torchext.needs import private
from torchext.store import Store

_tried: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by Dynamo's compile


class Sizes:
    def __init__(
        self, function: str, inputs: Sequence[Any], names: Sequence[str], place: Place, words: Words
    ) -> None:
        self._inputs: Hint = {}
        tensors, example = [], {}
        for name, value in zip(names, inputs, strict=False):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
                tensors.append((name, str(value.dtype), value.dim()))
                self._inputs[name] = [[*map(_fixed, value.shape)], [*map(_fixed, value.stride())]]
                example[words.withhold(name)] = [*map(_traced, value.shape)]
            elif isinstance(value, torch.SymInt) and not name.endswith(")") and ")[" not in name:
                self._inputs[name] = [[], [None]]
        self._live = {words.withhold(name): name for name in self._inputs}  # with the dicts' keys
        prefix = hash_of([sorted(tensors), place.profiles[0].identity])[:32]
        hint = {withheld: self._inputs[name] for withheld, name in self._live.items()}
        self.signature = Signature(function, place.hints, prefix, hint, example)

    def stored_hints(self, store: Store) -> list[Hint]:
        kind = self.signature.kind
        return [json.loads(store.get(kind, key) or "{}") for key in store.keys(kind, self.signature.prefix)]

    def widen(self, offered: Sequence[Hint]) -> bool:
        """Applies the narrowest hint that fits and is new. If there is one, Dynamo must start again."""
        context = torch._guards.CompileContext.try_get()
        if context is None or not torch._dynamo.config.automatic_dynamic_shapes:
            return False
        tried = _tried.setdefault(context, set())
        live = ({self._live.get(name, name): sizes for name, sizes in hint.items()} for hint in offered)
        hints = {key: hint for hint in live if (key := self.signature.prefix + hash_of(hint)) not in tried}
        if not (fitting := [key for key, hint in hints.items() if self._fits(hint)]):
            return False
        tried.add(key := min(fitting, key=lambda key: len(varying(hints[key]))))
        pgo, tracer = private("_dynamo.pgo"), private("_dynamo.symbolic_convert").InstructionTranslator
        for name in {name for name, *_ in varying(hints[key])}:
            size, stride = (
                tuple(pgo.auto_dynamic if each is None else pgo.auto_unset for each in part)
                for part in hints[key][name]
            )
            state = {"size": size, "stride": stride} if size else {"scalar": pgo.auto_dynamic}
            pgo.update_automatic_dynamic(tracer.current_tx(), name, pgo.FrameStateSizeEntry(**state))
        return True

    def _fits(self, hint: Hint) -> bool:
        return varying(hint) > varying(self._inputs) and all(
            theirs == ours or (theirs is None and ours not in (0, 1))  # torch specializes those
            for name, (sizes, _) in self._inputs.items()
            for ours, theirs in zip(sizes, hint[name][0], strict=True)
        )


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def _traced(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def save_hint(store: Store, signature: Signature) -> tuple[str, str]:
    store.cache.put(signature.kind, signature.key, json.dumps(signature.hint).encode())
    return signature.kind, signature.key
