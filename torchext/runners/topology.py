"""Lists AMD GPUs from the kernel driver's topology in sysfs. Reading it opens no device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchext.targets import Profile, profile_of_device

_NODES = "sys/class/kfd/kfd/topology/nodes"


@dataclass(frozen=True)
class _Device:
    profile: Profile
    uuid: str


def visible_gpus(environ: Mapping[str, str], root: Path = Path("/")) -> tuple[Profile, ...]:
    """The GPUs that a process with `environ` would see, in HIP's order."""
    nodes = sorted((root / _NODES).glob("[0-9]*"), key=lambda node: (len(node.name), node.name))
    devices = [device for node in nodes if (device := _read_device(node, environ, root))]
    # ROCr filters first, and HIP numbers what is left.
    devices = _select(devices, environ.get("ROCR_VISIBLE_DEVICES"))
    devices = _select(devices, environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES")))
    return tuple(device.profile for device in devices)


def _read_device(node: Path, environ: Mapping[str, str], root: Path) -> _Device | None:
    try:
        text = (node / "properties").read_text()
    except OSError:  # the driver refuses for a GPU outside this process's cgroup
        return None
    properties = {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)$", text)}
    if not all(properties.get(name) for name in ("simd_count", "simd_per_cu", "gfx_target_version")):
        return None  # a CPU
    if not (root / f"dev/dri/renderD{properties.get('drm_render_minor')}").exists():
        return None  # not passed to this container
    version = properties["gfx_target_version"]
    major, minor, stepping = version // 10000, version // 100 % 100, version % 100
    units = properties["simd_count"] // properties["simd_per_cu"]
    if major >= 10 and (major, minor) != (12, 5):
        units //= 2  # HIP counts pairs of units on RDNA
    if override := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", environ.get("HSA_OVERRIDE_GFX_VERSION", "").strip()):
        major, minor, stepping = map(int, override.groups())
    profile = profile_of_device(f"gfx{major}{minor:x}{stepping:x}", units)
    return _Device(profile, f"gpu-{properties.get('unique_id', 0):016x}")


def _select(devices: list[_Device], listed: str | None) -> list[_Device]:
    """Applies a *_VISIBLE_DEVICES list. It ends at the first entry that names no single new device."""
    if listed is None:
        return devices
    chosen: list[int] = []
    for entry in listed.lower().replace(" ", "").split(","):
        if entry.startswith("gpu-"):
            matches = [index for index, device in enumerate(devices) if device.uuid.startswith(entry)]
        else:
            matches = [int(entry)] if entry.isdecimal() and int(entry) < len(devices) else []
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return [devices[index] for index in chosen]
