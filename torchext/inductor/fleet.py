"""The fleet, with the sources that only torch knows: its lists of architectures and this node's GPUs."""

import os
import sys
from collections.abc import Sequence

from torchext import needs
from torchext.targets import TARGETS, Archs, Profile, choose_fleet, profile_of_device
from torchext.targets.installed import is_rocm_torch

_PROPERTIES = {
    "lds": "shared_memory_per_block",
    "wave_size": "warp_size",
    "registers": "regs_per_multiprocessor",
    "threads_per_unit": "max_threads_per_multi_processor",
    "threads_per_block": "max_threads_per_block",
}


def fleet(archs: Archs | None = None, own: Sequence[Profile] = ()) -> tuple[Profile, ...]:
    """The profiles to build for. Torch is imported only where it can add to the answer."""
    inherited = [("Inductor's config.rocm.arch", _configured), ("torch's build", _compiled_in)]
    return choose_fleet(archs, inherited=inherited, local=local_profiles(), own=own)


def other_gpus(archs: Archs | None) -> list[Profile]:
    """The fleet less this node's own GPUs, whatever else they report than their names lead one to expect."""
    own = local_profiles()
    here = {(profile.target, profile.compute_units) for profile in own}
    return [profile for profile in fleet(archs, own) if (profile.target, profile.compute_units) not in here]


def is_rocm_node() -> bool:
    """Whether torch drives AMD GPUs in this process."""
    if "torch" not in sys.modules and not os.path.exists("/dev/kfd"):
        return False
    import torch

    return bool(torch.version.hip) and bool(torch.cuda.is_available())


def local_profiles() -> tuple[Profile, ...]:
    """The profiles of those of this node's GPUs whose targets have names."""
    if not is_rocm_node():
        return ()
    import torch

    profiles = dict.fromkeys(map(device_profile, range(torch.cuda.device_count())))
    return tuple(profile for profile in profiles if profile.target in TARGETS)


def profiles_of_devices(indices: Sequence[int]) -> list[Profile]:
    """Those of the GPUs that a graph uses. One that uses none is filed under the current GPU."""
    profiles = [device_profile(index) for index in indices or [current_device()]]
    return profiles if len({profile.identity for profile in profiles}) > 1 else profiles[:1]


def current_device() -> int:
    import torch

    return int(torch.cuda.current_device())


def device_profile(index: int) -> Profile:
    import torch

    device = torch.cuda.get_device_properties(index)
    reported = {field: value for field, name in _PROPERTIES.items() if (value := getattr(device, name, 0))}
    return profile_of_device(device.gcnArchName, device.multi_processor_count, device.name, **reported)


def _configured() -> list[str]:
    # The setting has no variable, so it is empty until a program has imported it.
    config = sys.modules.get("torch._inductor.config")
    return list(config.rocm.arch) if config else []


def _compiled_in() -> list[str]:
    if not is_rocm_torch():
        return []
    import torch

    # torch.cuda.get_arch_list() reads the same string, but answers nothing on a machine without a GPU.
    flags = torch._C._cuda_getArchFlags() if needs.TORCH_TARGETS.is_available() else None
    names = (name.partition(":")[0] for name in (flags or "").split())
    return [name for name in names if name in TARGETS and TARGETS[name].instinct]
