"""Inductor's compile processes copy the environment once, so a pool ends whenever our settings change.

Under strict there is nothing to compile, and the pool would hang on a `StrictMiss`: it is not used.
"""

import os
from collections.abc import Callable
from typing import Any

from torchext.hooks import triton_hook
from torchext.needs import private
from torchext.patching import Patches


def patch(patches: Patches) -> None:
    module = private("_inductor.async_compile")
    end_pool = module.shutdown_compile_workers
    inherited = None if module._pool_set else _settings()

    def checking(original: Callable[[], bool]) -> Any:
        def use_process_pool() -> bool:
            nonlocal inherited
            if (server := triton_hook.active()) and server.strict:
                return False
            if (current := _settings()) != inherited:
                inherited = current
                end_pool()
            return original()

        return staticmethod(use_process_pool)

    patches.wrap(module.AsyncCompile, "use_process_pool", checking)
    patches.on_undo(end_pool)


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("TORCHEXT_")}
