"""What Inductor decides by timing as it compiles a graph. Each result is stored for a whole profile.

A virtual GPU cannot time, so a build uses the results that there are, and names the others.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from torchext import needs
from torchext.graphs.key import Place
from torchext.lookup.timings import Question, Timings, on_any_device
from torchext.needs import private
from torchext.patching import Patches

_GPU_NAME = re.compile(r"^\('cuda:[^']*'")  # in torch 2.16's key. Nodes of one profile report several.


class _WouldTime(Exception):
    pass


class Decisions:
    def __init__(self, timings: Timings, place: Place, times: bool) -> None:
        """Unless it `times`, it pads no product without a result: that would rename later kernels."""
        self._timings, self._profile, self.times = timings, place.profiles[0], times
        self.untimed: dict[str, str] = {}  # in words, by their keys in the store

    def has_answer_to(self, keys: Iterable[str]) -> bool:
        return any(self._timings.get(Question(self._profile.target, key)) is not None for key in keys)

    def name_open(self) -> None:
        for what in self.untimed.values():
            self._timings.leave_open(what)

    def pad(self, patches: Patches) -> None:
        padding = private("_inductor.fx_passes.pad_mm")

        def would_time(_key: str) -> None:
            raise _WouldTime

        def deciding(original: Any) -> Any:
            def _should_pad(*args: Any, **kwargs: Any) -> bool:
                if torch._inductor.config.force_shape_pad or not needs.DECISIONS.is_available():
                    return bool(
                        (self.times or torch._inductor.config.force_shape_pad) and original(*args, **kwargs)
                    )
                left, right = args[1:3]
                product = padding.should_pad_bench_key(*args, **kwargs)
                question, released = (
                    Question.of_graph(self._profile, "padding", left.device.type, each)
                    for each in (_GPU_NAME.sub("('cuda'", product), product)
                )
                for known in map(self._timings.get, dict.fromkeys([question, released])):
                    if known is not None:
                        return bool(known)
                if self.times:
                    self._timings.put(question, pads := bool(original(*args, **kwargs)))
                    return pads
                with Patches() as asking:
                    asking.set(padding, "is_mm_compute_bound", lambda *_: True)  # only the GPU can tell
                    asking.set(padding, "get_cached_should_pad", would_time)
                    try:
                        original(*args, **kwargs)
                    except _WouldTime:
                        self.untimed[question.key] = (
                            f"padding {left.dtype} {list(left.shape)} @ {list(right.shape)}"
                        )
                return False

            return _should_pad

        patches.wrap(padding, "_should_pad", deciding)

    def choose(self, patches: Patches) -> None:
        """Among `max-autotune`'s templates, and their fusions with what follows."""

        def templates(original: Any) -> Any:
            def lookup(
                cache: Any,
                choices: Sequence[Any],
                op: str,
                inputs: str,
                benchmark: Any,
                *args: Any,
                **kwargs: Any,
            ) -> Any:
                def times() -> list[float] | None:
                    found = original(cache, choices, op, inputs, benchmark, *args, **kwargs)
                    return [found[each] for each in choices] if len(found) == len(choices) else None

                asked = (op, inputs, torch.get_float32_matmul_precision(), args, kwargs.get("hint_override"))
                what = f"the templates of {op}" if benchmark else None
                found = self._result(what, (*asked, [*map(_choice, choices)]), times)
                return dict(zip(choices, found, strict=True)) if found else {}

            return lookup

        def fusions(original: Any) -> Any:
            def benchmark_codegened_module(scheduling: Any, mod: Any, *args: Any, **kwargs: Any) -> Any:
                source = on_any_device(Path(mod.__file__).read_text("utf-8"))
                time = self._result("a fusion", source, lambda: original(scheduling, mod, *args, **kwargs)[0])
                return time, mod.__file__

            return benchmark_codegened_module

        if needs.DECISIONS.is_available():
            patches.wrap(private("_inductor.codecache").PersistentCache, "lookup", templates)
            patches.wrap(
                private("_inductor.codegen.triton").TritonScheduling, "benchmark_codegened_module", fusions
            )

    def _result(self, what: str | None, asked: object, time: Callable[[], Any]) -> Any:
        question = Question.of_graph(self._profile, asked)
        if (result := self._timings.get(question)) is None and (result := time()) is not None:
            self._timings.put(question, result)
            if what and not self.times:
                self.untimed[question.key] = what
        return result


def _choice(choice: Any) -> str:
    """Torch's own key for a template holds the device's index."""
    path = getattr(getattr(choice, "bmreq", None), "module_path", None)
    return on_any_device(Path(path).read_text("utf-8")) if path else str(choice.hash_key())
