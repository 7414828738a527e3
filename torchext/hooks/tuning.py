"""The winners of Inductor's kernel autotuning, kept in the store in place of its `.best_config` files.

Those files are named after a source that holds the device index, so each rank would tune again, and
an old one would hide the other candidates from a recording.
"""

import builtins
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchext.hooks import searches, triton_hook
from torchext.lookup.timings import Question
from torchext.needs import private
from torchext.patching import Patches


@dataclass(frozen=True)
class Winner:
    """One kernel's place in the store, with the two methods of Inductor's local cache.

    It is made in a compile process and pickled to the parent, which tunes, so it holds no store.
    """

    questions: list[Question]
    is_searched_for: bool

    def get(self, _file: str) -> dict[str, Any] | None:
        server = triton_hook.active()
        stored = map(server.timings.get, self.questions) if server else ()
        return next((config for config in stored if isinstance(config, dict)), None)

    def put(self, _file: str, config: dict[str, Any]) -> None:
        """A strict node's search is cut short, so its winner must not end those of later runs."""
        if (server := triton_hook.active()) and not (server.strict and self.is_searched_for):
            server.timings.put(self.questions[0], config)


def has_winner(kernel: Any) -> bool:
    return (kernel.autotune_cache_info or {}).get("autotune_cache_state") == "hit"


def _late_winner(kernel: Any) -> Any:
    """Its launcher, if any. A search goes on from the times themselves."""
    place, file = getattr(getattr(kernel.save_cache_hook, "__self__", None), "local_cache", None) or (
        None,
        "",
    )
    if isinstance(place, Winner) and not place.is_searched_for and (stored := place.get(file)):
        return next(
            (each for each in kernel.launchers if each.cache_hash == stored.get("triton_cache_hash")), None
        )
    return None


def _without_the_compiler(function: Any) -> Any:
    """The same function, but it imports `clone_preserve_strides` from where the compiler itself has it."""

    def load(name: str, here: Any, local: Any, names: Any, level: int) -> Any:
        return __import__(
            "utils" if names == ("clone_preserve_strides",) else name, here, local, names, level
        )

    space = {**function.__globals__, "__builtins__": {**vars(builtins), "__import__": load}}
    return types.FunctionType(function.__code__, space, None, function.__defaults__, function.__closure__)


def patch(patches: Patches) -> None:
    compiler_config = private("compiler.config")

    def through_the_store(original: Any) -> Any:
        def create(inductor_meta: Any, filename: str, configs_hash: str, *args: Any, **kwargs: Any) -> Any:
            cache = original(inductor_meta, filename, configs_hash, *args, **kwargs)
            if cache is not None and cache.local_cache and Path(filename).is_file():
                source = Path(filename).read_text("utf-8")
                if questions := Question.of_kernel(source, configs_hash, compiler_config.cache_key_tag):
                    cache.local_cache = (
                        Winner(questions, searches.is_on(inductor_meta)),
                        cache.local_cache[1],
                    )
            return cache

        return staticmethod(create)

    def unless_tuned(original: Any) -> Any:
        """A winner has beaten the halved blocks, or is one. Inductor would halve it again at each start."""

        def scale(kernel: Any) -> None:
            if not (has_winner(kernel) and kernel.device_props.type == "hip"):
                original(kernel)

        return scale

    def unless_timed(original: Any) -> Any:
        """Another rank may have found the winner since the kernel was loaded. None waits for that."""

        def choose(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            with Patches() as untimed:
                if winner := _late_winner(kernel):
                    vars(kernel)["bench"] = lambda launcher, *_, **__: float(launcher is not winner)
                    untimed.on_undo(lambda: vars(kernel).pop("bench"))
                return original(kernel, *args, **kwargs)

        return choose

    autotuner = private("_inductor.runtime.triton_heuristics").CachingAutotuner
    patches.wrap(private("_inductor.runtime.autotune_cache").AutotuneCache, "create", through_the_store)
    patches.wrap(autotuner, "_dynamic_scale_rblock", unless_tuned)
    patches.wrap(autotuner, "autotune_to_one_config", unless_timed)
    patches.wrap(autotuner, "maybe_clone_args", _without_the_compiler)
    searches.patch(patches, autotuner)
