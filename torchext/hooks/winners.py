"""The winners of `@triton.autotune`, kept in the store. Triton times every config again in each process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from torchext.lookup.timings import Question
from torchext.patching import MOVED, Patches
from torchext.targets.installed import triton_identity


@dataclass
class _Race:
    """One that is under way."""

    question: Question
    configs: Sequence[Any]
    is_decided: bool
    times: list[Any] = field(default_factory=list)


def patch(patches: Patches, active: Callable[[], Any]) -> None:
    """Triton prunes once for each tuning key, and then times what is left. A later launch does neither."""

    def pruning(original: Any) -> Any:
        def prune_configs(tuner: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
            configs, tuner._race = original(tuner, kwargs, *more, **named), None
            if (server := active()) and len(configs) > 1 and (question := _question(tuner, configs, kwargs)):
                winner = server.timings.get(question)
                tuner._race = _Race(question, configs, is_decided=winner in range(len(configs)))
                if tuner._race.is_decided:
                    return [configs[winner]]
                server.timings.leave_open(f"the configs of {tuner.base_fn.__name__}")
            return configs

        return prune_configs

    def timing(original: Any) -> Any:
        def _bench(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            race = getattr(tuner, "_race", None)
            if race and race.is_decided:  # older releases time even a lone config
                return [0.0] * 3
            time = original(tuner, *args, **kwargs)
            if race and (server := active()):
                race.times.append(time)
                if len(race.times) == len(race.configs):
                    server.timings.put(race.question, race.times.index(min(race.times)))
            return time

        return _bench

    patches.wrap(Autotuner, "prune_configs", pruning, needs=["kwargs"])
    patches.wrap(Autotuner, "_bench", timing, needs=["config"])


def _question(tuner: Any, configs: Sequence[Any], kwargs: Mapping[str, Any]) -> Question | None:
    """None unless this is an AMD GPU."""
    with suppress(*MOVED):
        gpu, function = driver.active, tuner.fn
        if (target := gpu.get_current_target()).backend != "hip":
            return None
        while not hasattr(function, "cache_key"):
            function = function.fn
        arguments = {**tuner.nargs, **kwargs}
        return Question.of_triton(
            target.arch,
            [function.cache_key, triton_identity(), *map(str, configs)],
            [arguments.get(name) for name in tuner.keys],
            [str(arguments[name].dtype) for name in tuner.arg_names if hasattr(arguments.get(name), "dtype")],
            gpu.utils.get_device_properties(gpu.get_current_device())["multiprocessor_count"],
        )
    return None
