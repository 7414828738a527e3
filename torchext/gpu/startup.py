"""The virtual GPU's patch groups, in order, and a check that each took effect."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torchext.gpu.state import VirtualGpu
from torchext.patching import Patches

# Each has install(patches) and check(profile). The first two come before Dynamo and Inductor are
# imported, since those read torch.version.hip and bind torch.cuda's functions when they load.
GROUPS = ("device", "vtables", "operators", "allocator", "attention", "driver", "launches")


def groups(names: Sequence[str] = GROUPS) -> Iterator[Any]:
    return (importlib.import_module(f"{__package__}.{name}") for name in names)


def check(gpu: VirtualGpu) -> None:
    """Under torch's defaults, which a program may have changed by now. Its tensors count for no peak."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    VirtualGpu.current = VirtualGpu(gpu.profile, gpu.label, gpu.shared, gpus=gpu.gpus)
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.autocast("cuda", enabled=False),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        Patches() as patches,
    ):
        patches.on_undo(partial(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled))
        torch._C._set_cudnn_enabled(True)
        for group in groups():
            group.check(gpu.profile)
    VirtualGpu.current = gpu
