"""AITER on the virtual GPU. Its operators' Python runs, for their Triton kernels, as far as its HIP code."""

import sys
from typing import Any

from torchext.patching import Patches
from torchext.virtual import operators


def join(patches: Patches) -> None:
    """Once `aiter.jit.core` has been imported. Each native call starts by finding or building its library."""

    def unless_in_operator(find: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if operators.is_in_body():
                raise NotImplementedError("AITER's native code needs a real GPU")
            return find(*args, **kwargs)

        return call

    core = sys.modules["aiter.jit.core"]
    for name in {"get_module", "get_user_jit_dir"} & vars(core).keys():
        patches.wrap(core, name, unless_in_operator)
