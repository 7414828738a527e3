"""AMD's library, for the GPUs of the stand-in node. A virtual GPU has its own."""

import os
from types import SimpleNamespace

_TARGETS = [word.partition(":")[0] for word in os.environ.get("FAKE_HIP_DEVICES", "").split()[::3]]
_GPUS = {
    "gfx90a": ("0x740c", "AMD Instinct MI250X/MI250", 64),
    "gfx942": ("0x74a1", "Aqua Vanjaram", 192),
    "gfx950": ("0x75a3", "AMD Instinct MI355 OAM", 288),
}

AmdSmiException = RuntimeError
AmdSmiMemoryType = SimpleNamespace(VRAM=0)
amdsmi_init = amdsmi_shut_down = amdsmi_get_gpu_device_uuid = amdsmi_topo_get_numa_node_number = lambda *_: 0


def amdsmi_get_processor_handles():
    return _TARGETS


def amdsmi_get_gpu_asic_info(target):
    return {"target_graphics_version": target, "device_id": _GPUS[target][0], "market_name": _GPUS[target][1]}


def amdsmi_get_gpu_memory_total(target, _):
    return _GPUS[target][2] << 30


def amdsmi_topo_get_link_type(*_):
    return {"hops": 1, "type": 2}
