"""Searches in which a kernel's timings lead to the next config: coordinate descent, and a combo kernel's.

No build can know where one will end. So it adds the first steps, and a strict node goes only as far as those.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torchext.errors import StrictMiss
from torchext.hooks import triton_hook
from torchext.job.misses import Reason
from torchext.patching import Patches

MOST_NEARBY = 16  # configs that a build adds to one kernel
_WHY = "the search for its fastest config compiles those that its timings lead to"


def is_on(inductor_meta: Mapping[str, Any]) -> bool:
    return bool(inductor_meta.get("coordinate_descent_tuning") or inductor_meta.get("combo_tuning_groups"))


def would_descend(kernel: Any) -> bool:
    is_free = kernel.heuristic_type.name not in ("TEMPLATE", "USER_AUTOTUNE", "FIXED")
    return bool(
        kernel.inductor_meta.get("coordinate_descent_tuning")
        and getattr(kernel, "_should_coordesc_tune", is_free)
    )


def nearby_configs(kernel: Any) -> list[Any]:
    """Those one step from a config of `kernel`. Any of its configs may win, so they take turns."""

    def steps(start: Any) -> list[Any]:
        asked: list[Any] = []

        def time(config: Any) -> float:
            asked.append(config)
            return 1.0

        copy.deepcopy(kernel.coordesc_tuner).autotune(time, start, 1.0)
        return asked

    in_turn = itertools.chain(*itertools.zip_longest(*map(steps, kernel.configs)))
    known = {str(config) for config in kernel.configs}
    found = {str(config): config for config in in_turn if config and str(config) not in known}
    return [*found.values()][:MOST_NEARBY]


@contextmanager
def _searching(kernel: Any) -> Iterator[None]:
    """Under `strict`, a config that is not stored raises a LookupError, and is no miss."""

    def if_stored(config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(kernel)._precompile_config(kernel, config, *args, **kwargs)
        except StrictMiss:
            raise LookupError(config) from None

    if (server := triton_hook.active()) is None:
        yield
        return
    kernel._precompile_config = if_stored
    try:
        with server.searching(Reason.UNTUNED if server.tunes else Reason.FOUND_BY_TIMING, _WHY):
            yield
    finally:
        del kernel._precompile_config


def patch(patches: Patches, autotuner: Any) -> None:
    def descending(original: Any) -> Any:
        def descend(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            with _searching(kernel):  # Inductor passes over a config that raises
                return original(kernel, *args, **kwargs)

        return descend

    def combining(original: Any) -> Any:
        def combine(kernel: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
            with _searching(kernel), suppress(LookupError):
                return original(kernel, launcher, *args, **kwargs)
            launcher.config.found_by_combo_autotune = True
            return launcher

        return combine

    patches.wrap(autotuner, "coordinate_descent_tuning", descending)
    if hasattr(autotuner, "_combo_sequential_autotune"):
        patches.wrap(autotuner, "_combo_sequential_autotune", combining, needs=["launcher"])
