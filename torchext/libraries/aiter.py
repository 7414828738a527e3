"""AITER on the virtual GPU. Its operators' Python runs, for their Triton kernels, as far as its HIP code."""

import functools
import importlib.util
import os
import sys
from typing import Any

from torchext.gpu import operators
from torchext.gpu.state import VirtualGpu
from torchext.job.misses import Miss, Reason
from torchext.patching import Patches


@functools.cache
def _count_unless_built(core: Any, name: str) -> None:
    """AITER builds a module that it cannot import, and one that has code for other GPUs alone."""
    spec = importlib.util.find_spec(name if "AITER_JIT_DIR" in os.environ else f"aiter.jit.{name}")
    targets = core._so_offload_archs(spec.origin) if spec and hasattr(core, "_so_offload_archs") else ()
    if spec is None or (targets and VirtualGpu.current.profile.target not in targets):
        detail = "AITER builds it with hipcc, as the image lacks it for this GPU; a pack holds none"
        Miss("kernel", name, Reason.COMPILED_ON_THE_NODE, detail).count()


def patch(patches: Patches) -> None:
    """Once `aiter.jit.core` has been imported. Each native call starts by finding or building its library."""
    core = sys.modules["aiter.jit.core"]

    def unless_in_operator(find: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not operators.is_in_body():
                return find(*args, **kwargs)
            for module in (*args, *kwargs.values()):
                _count_unless_built(core, module)
            raise NotImplementedError("AITER's native code needs a real GPU")

        return call

    for name in {"get_module", "get_user_jit_dir"} & vars(core).keys():
        patches.wrap(core, name, unless_in_operator)
