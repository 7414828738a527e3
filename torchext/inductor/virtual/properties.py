"""A profile, in the words of a ROCm build's `torch.cuda.get_device_properties`."""

from dataclasses import dataclass

from torchext.inductor.virtual.job import Worker
from torchext.targets import Profile

DEVICE_COUNT = 8  # what torch's stand-in device guard offers

_was_read = False


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    gcnArchName: str
    major: int
    minor: int
    multi_processor_count: int
    warp_size: int
    regs_per_multiprocessor: int
    max_threads_per_multi_processor: int
    max_threads_per_block: int
    shared_memory_per_block: int
    shared_memory_per_multiprocessor: int
    # A profile does not hold the rest: they feed estimates of run time, and no generated code.
    total_memory: int = 64 << 30
    L2_cache_size: int = 4 << 20
    clock_rate: int = 1_700_000
    memory_clock_rate: int = 1_600_000
    memory_bus_width: int = 4096
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "virtual"

    @classmethod
    def of(cls, profile: Profile) -> "DeviceProperties":
        family = "Instinct" if profile.target.startswith("gfx9") else "Radeon"
        features = ":sramecc+:xnack-" if family == "Instinct" else ""
        return cls(
            name=f"AMD {family} {profile.name.upper()}",
            gcnArchName=profile.target + features,
            major=int(profile.target[3:-2]),  # gfx<major><minor><stepping>
            minor=int(profile.target[-2], 16),
            multi_processor_count=profile.compute_units,
            warp_size=profile.wave_size,
            regs_per_multiprocessor=profile.registers,
            max_threads_per_multi_processor=profile.threads_per_unit,
            max_threads_per_block=profile.threads_per_block,
            shared_memory_per_block=profile.lds,
            shared_memory_per_multiprocessor=profile.lds,
        )


def current_profile() -> Profile:
    global _was_read
    _was_read = True
    return Worker.current.profile


def was_read() -> bool:
    return _was_read
