"""A profile, in the words of a ROCm build's `torch.cuda.get_device_properties`."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from torchext.gpu.state import VirtualGpu
from torchext.targets import Profile, target_like

DEVICE_COUNT = 8  # what torch's stand-in device guard offers

# A profile holds none of these, and Inductor's code depends on none, but a model may choose a path by them.
# Nominal figures of each target's commonest GPU: memory in GiB, L2 in MiB, both clocks in MHz, bus in bits.
_NOMINAL = {
    "gfx908": (32, 8, 1502, 1200, 4096),
    "gfx90a": (64, 8, 1700, 1600, 4096),
    "gfx942": (192, 4, 2100, 1300, 8192),
    "gfx950": (288, 4, 2400, 2000, 8192),
    "gfx1100": (24, 6, 2500, 1250, 384),
    "gfx1101": (16, 4, 2430, 1219, 256),
    "gfx1150": (16, 2, 2900, 1000, 128),
    "gfx1151": (96, 2, 2900, 1000, 256),
    "gfx1200": (16, 4, 3130, 1258, 128),
    "gfx1201": (16, 8, 2970, 1258, 256),
    "gfx1250": (432, 192, 2700, 1600, 24576),
}

_MEMORY = {
    "mi325x": 256,
    "mi300a": 128,
    "mi300x-dpx": 96,
    "mi300x-qpx": 48,
    "mi300x-cpx": 24,
}  # of the others

# These read a GPU's name or memory in every job, and compile the same for its twins.
_INDIFFERENT = re.compile(
    r"torch\._inductor\..*|torch\._dynamo\.(package|debug_utils)|torchext\.(gpu\.native|inductor\.fleet)"
)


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
    total_memory: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "virtual"
    pci_domain_id: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0

    def __getattribute__(self, name: str) -> Any:
        if name in ("name", "total_memory") and hasattr(VirtualGpu, "current"):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") == "torch.cuda":
                frame = frame.f_back
            if not _INDIFFERENT.fullmatch(frame.f_globals.get("__name__", "")):
                VirtualGpu.current.identify()
        return object.__getattribute__(self, name)

    @classmethod
    def of(cls, profile: Profile) -> "DeviceProperties":
        family = "Instinct" if target_like(profile.target).instinct else "Radeon"
        features = ":sramecc+:xnack-" if family == "Instinct" else ""
        memory, l2, clock, memory_clock, bus = _NOMINAL.get(profile.target, _NOMINAL["gfx90a"])
        return cls(
            name=f"AMD {family} {profile.name.partition('-')[0].upper()}",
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
            total_memory=_MEMORY.get(profile.name, memory) << 30,
            L2_cache_size=l2 << 20,
            clock_rate=clock * 1000,
            memory_clock_rate=memory_clock * 1000,
            memory_bus_width=bus,
        )


def current_profile() -> Profile:
    return VirtualGpu.current.profile


def current_properties() -> DeviceProperties:
    return DeviceProperties.of(current_profile())
