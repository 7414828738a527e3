"""Stands for AMD's `amdsmi` package, which servers ask for their GPUs before they ask torch."""

import enum
from typing import Any

from torchext.gpu.properties import current_profile, current_properties
from torchext.gpu.state import VirtualGpu

# vLLM chooses its tuned configs by these. A partition has its whole GPU's.
_DEVICE_IDS = {
    "mi300a": "0x74a0",
    "mi300x": "0x74a1",
    "mi308x": "0x74a2",
    "mi325x": "0x74a5",
    "mi350x": "0x75a0",
    "mi355x": "0x75a3",
    "rx7900xtx": "0x744c",
    "radeon890m": "0x150e",
    "radeon8060s": "0x1586",
    "rx9070xt": "0x7550",
}
# Where amdsmi's name is not HIP's. In vLLM's image, gfx950 goes by the name on its board.
_NAMES = {"mi250": "MI250X/MI250", "mi250x": "MI250X/MI250", "mi350x": "MI350 OAM", "mi355x": "MI355 OAM"}


class AmdSmiException(Exception):
    pass


AmdSmiLibraryException = AmdSmiException
AmdSmiMemoryType = enum.Enum("AmdSmiMemoryType", ["VRAM"])


def amdsmi_init(*_: Any) -> None:
    pass


amdsmi_shut_down = amdsmi_init


def amdsmi_get_processor_handles() -> list[int]:
    return list(range(VirtualGpu.current.gpus))


def amdsmi_get_gpu_asic_info(handle: int) -> dict[str, str]:
    VirtualGpu.current.identify()
    profile = current_profile()
    gpu = profile.name.partition("-")[0]
    return {
        "target_graphics_version": profile.target,
        "device_id": _DEVICE_IDS.get(gpu, ""),
        "market_name": f"AMD Instinct {_NAMES[gpu]}" if gpu in _NAMES else current_properties().name,
    }


def amdsmi_get_gpu_device_uuid(handle: int) -> str:
    return f"virtual-{handle}"


def amdsmi_get_gpu_memory_total(handle: int, kind: Any) -> int:
    return current_properties().total_memory


def amdsmi_topo_get_link_type(one: int, other: int) -> dict[str, int]:
    return {"hops": 1, "type": 2}  # XGMI


def amdsmi_topo_get_numa_node_number(handle: int) -> int:
    return 0


def __getattr__(name: str) -> Any:
    def unanswered(*_: Any, **__: Any) -> None:
        raise AmdSmiException(f"a virtual GPU has no answer to {name}")

    if not name.startswith("amdsmi_"):
        raise AttributeError(name)
    return unanswered
