"""What Inductor decides by timing as it compiles a graph. Each result is stored for a whole profile.

A virtual GPU cannot time, so a build uses the results that there are, and names the others.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torchext import needs
from torchext.graphs.key import Place
from torchext.hooks.tuning import on_any_device
from torchext.keys.key import hash_of
from torchext.needs import private
from torchext.patching import Patches
from torchext.targets.installed import local_software

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer


class _WouldTime(Exception):
    pass


class Decisions:
    def __init__(self, server: "KernelServer", place: Place, times: bool) -> None:
        """Unless it `times`, it pads no product without a result: that would rename later kernels."""
        self._server, self._profile, self.times = server, place.profiles[0], times
        self.kind = f"tuning/{self._profile.target}"
        self.untimed: dict[str, str] = {}  # in words, by their keys in the store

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
                key = self._key("padding", left.device.type, padding.should_pad_bench_key(*args, **kwargs))
                if (known := self._server.decision(self.kind, key)) is not None:
                    return bool(known)
                if self.times:
                    self._server.decide(self.kind, key, pads := bool(original(*args, **kwargs)))
                    return pads
                with Patches() as asking:
                    asking.set(padding, "is_mm_compute_bound", lambda *_: True)  # only the GPU can tell
                    asking.set(padding, "get_cached_should_pad", would_time)
                    try:
                        original(*args, **kwargs)
                    except _WouldTime:
                        self.untimed[key] = f"padding {left.dtype} {list(left.shape)} @ {list(right.shape)}"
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

    def _result(self, what: str | None, question: object, time: Callable[[], Any]) -> Any:
        key = self._key(question)
        if (result := self._server.decision(self.kind, key)) is None and (result := time()) is not None:
            self._server.decide(self.kind, key, result)
            if what and not self.times:
                self.untimed[key] = what
        return result

    def _key(self, *question: object) -> str:
        software = local_software()
        return hash_of([question, self._profile.identity, software.torch, software.triton])


def _choice(choice: Any) -> str:
    """Torch's own key for a template holds the device's index."""
    path = getattr(getattr(choice, "bmreq", None), "module_path", None)
    return on_any_device(Path(path).read_text("utf-8")) if path else str(choice.hash_key())
