"""RCCL's settings, which follow the GPU and the number of GPUs."""

from torchext.runners.model import Plan
from torchext.targets import PROFILES, Profile


def advise_channels(plan: Plan, gpus: tuple[Profile, ...]) -> None:
    mi300x = PROFILES["mi300x"]  # an MI325X has the same target and units; an MI300A has fewer units
    if len(gpus) < 2 or {(gpu.target, gpu.compute_units) for gpu in gpus} != {
        (mi300x.target, mi300x.compute_units)
    }:
        return
    if plan.system.setting("NCCL_MAX_NCHANNELS"):
        plan.advise("NCCL_MIN_NCHANNELS", None, "you limit the channels with NCCL_MAX_NCHANNELS")
    else:
        plan.advise("NCCL_MIN_NCHANNELS", "112", "AMD's advice for several MI300X or MI325X")
