"""vLLM's monitor takes each kernel's first use for a compile. It is told only of those that were compiled."""

import sys
from contextlib import suppress
from typing import Any

from torchext.hooks import triton_hook
from torchext.patching import MissingHookPoint, Patches


def patch(patches: Patches, is_node: bool) -> None:
    """Once `vllm.utils.jit_monitor` has been imported. A build compiles on purpose, and the gate counts."""

    def unless_stored(report: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> None:
            if is_node and not ((server := triton_hook.active()) and server.last_was_stored):
                report(*args, **kwargs)

        return call

    with suppress(MissingHookPoint):
        patches.wrap(sys.modules["vllm.utils.jit_monitor"], "_log_triton_jit_compile", unless_stored)
