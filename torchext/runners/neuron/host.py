"""What a machine has of Neuron: the platform, the devices, the compiler and the PJRT plugin."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from torchext import settings
from torchext.errors import UnsupportedError
from torchext.runners.neuron.pjrt import api_version
from torchext.runners.system import System, find_program
from torchext.targets.installed import package_root

_PLUGIN_NAMES = ("libneuronpjrt.so", "libpjrt_neuron.so")


@dataclass(frozen=True)
class Host:
    platform: str  # such as "Linux x86_64"
    ec2: bool
    devices: tuple[int, ...]  # a container may lack number 0
    compiler: str | None
    plugin: Path | None
    api_version: str | None
    refusal: str | None  # why `plugin` has no version
    cache: Path


def detect_host(system: System, root: Path = Path("/")) -> Host:
    compiler, plugin = find_program("neuronx-cc", system), _find_plugin(system)
    version = refusal = None
    if plugin:
        try:
            version = api_version(plugin, {**system.environ, "PATH": path_with(compiler, system)})
        except UnsupportedError as error:
            refusal = str(error)
    numbers = (device.name.removeprefix("neuron") for device in root.glob("dev/neuron*"))
    return Host(
        f"{platform.system()} {platform.machine()}",
        _is_ec2(root),
        tuple(sorted(int(number) for number in numbers if number.isdecimal())),
        compiler,
        plugin,
        version,
        refusal,
        settings.cache_dir(),
    )


def path_with(compiler: str | None, system: System) -> str:
    """The user's PATH, with the compiler's directory at its end unless it is there already."""
    path = system.environ.get("PATH", os.defpath)
    if compiler is None or os.path.dirname(compiler) in map(os.path.abspath, path.split(os.pathsep)):
        return path
    return path + os.pathsep + os.path.dirname(compiler)


def _is_ec2(root: Path) -> bool:
    """From the firmware's vendor name, which needs no call to the metadata service."""
    with contextlib.suppress(OSError):
        return (root / "sys/devices/virtual/dmi/id/sys_vendor").read_bytes().strip() == b"Amazon EC2"
    return False


def _find_plugin(system: System) -> Path | None:
    if named := system.setting("NEURON_LIBRARY_PATH"):
        return Path(named)
    listed = system.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    directories = filter(None, [package_root("libneuronxla"), *listed, "/opt/aws/neuron/lib"])
    candidates = (Path(directory, name).absolute() for directory in directories for name in _PLUGIN_NAMES)
    return next(filter(os.path.isfile, candidates), None)
