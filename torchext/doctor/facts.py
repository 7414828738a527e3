"""What `torchext doctor` finds out about this machine. Nothing here fails: a fault is part of the answer."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from torchext import needs, settings
from torchext.compiler.codegen import choose_codegen
from torchext.errors import TorchextError
from torchext.inductor.fleet import fleet, local_profiles
from torchext.loader import hip
from torchext.processes import Child
from torchext.redaction import redact_url
from torchext.runners.topology import visible_gpus
from torchext.targets import TARGETS, choose_fleet
from torchext.targets.installed import is_rocm_torch, triton_root

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

# Other tools' variables that change which GPUs there seem to be, or what is built for them.
_INHERITED = (
    "PYTORCH_ROCM_ARCH",
    OVERRIDE,
    "HSA_XNACK",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "ROCM_HOME",
    "ROCM_PATH",
    "TRITON_LIBHIP_PATH",
    "TRITON_OVERRIDE_ARCH",
)


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    origin: str
    error: TorchextError | None = None


@dataclass(frozen=True)
class Node:
    runtime: hip.Runtime | None
    devices: tuple[hip.Device, ...]
    error: TorchextError | None = None


def find_node() -> Node:
    runtime = None
    try:
        runtime = hip.runtime()
        return Node(runtime, hip.devices())
    except TorchextError as error:
        return Node(runtime, (), error)


def find_codegen() -> str | TorchextError:
    """The producer of this machine's slices, or why it can build none."""
    try:
        triton_root()
        return choose_codegen().producer
    except TorchextError as error:
        return error


def find_lacking() -> dict[str, str]:
    """The features that cannot be had, and why. Importing torch and Triton may crash or hang."""
    try:
        with Child("importing torch and Triton").start() as child:
            return child.call(needs.lacking_features, total=600)
    except (TorchextError, OSError) as error:
        return dict.fromkeys(needs.FEATURES, str(error).partition("\n")[0])


def find_settings() -> list[Setting]:
    def switch(name: str) -> Callable[[], str]:
        return lambda: "on" if settings.flag(name) else "off"

    def path(name: str) -> Callable[[], str]:
        return lambda: settings.text(name) or "searched for"

    readers = {
        settings.ARCHS: lambda: ",".join(profile.name for profile in fleet()),
        settings.CACHE_DIR: lambda: str(settings.cache_dir()),
        settings.CLANG: path(settings.CLANG),
        settings.CODEGEN: settings.codegen,
        settings.ENABLE: switch(settings.ENABLE),
        settings.FETCH_TIMEOUT: lambda: f"{settings.fetch_timeout():g} s",
        settings.HIP_LIBRARY: path(settings.HIP_LIBRARY),
        settings.PACKS: lambda: ",".join(map(redact_url, settings.packs())) or "none",
        settings.SKIP_TRACING: switch(settings.SKIP_TRACING),
        settings.STRICT: switch(settings.STRICT),
    }
    found = []
    for name in settings.VARIABLES:
        try:
            found.append(Setting(name, readers[name](), _origin(name)))
        except TorchextError as error:
            found.append(Setting(name, settings.text(name) or "", _origin(name), error))
    return found + [
        Setting(name, os.environ[name], "environment") for name in _INHERITED if name in os.environ
    ]


def _origin(name: str) -> str:
    if settings.text(name):
        return "environment"
    if name != settings.ARCHS:
        return "default"
    passed_over = []

    def next_source() -> list[str]:
        passed_over.append("PYTORCH_ROCM_ARCH")
        return []

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # reading the value has warned of any unknown names
        without_torch = choose_fleet(inherited=[("", next_source)], local=local_profiles())
        if not passed_over:
            return "PYTORCH_ROCM_ARCH"
        return "default" if fleet() == without_torch else "torch's build"


def find_notes(node: Node) -> list[str]:
    """What is not wrong in itself, and may surprise."""
    notes = []
    if override := settings.text(OVERRIDE):
        notes.append(
            f"{OVERRIDE}={override} changes the target that HIP reports. "
            "Slices are selected by that target, not by the hardware's own."
        )
    if not node.devices and (shown := visible_gpus(os.environ)):
        notes.append(
            f"The kernel driver shows {len(shown)} AMD GPUs, and HIP shows none. Is /dev/kfd accessible?"
        )
    if node.devices and not is_rocm_torch():
        notes.append("This torch is not a ROCm build, so it cannot use these GPUs. FatKernel can.")
    if unknown := sorted({device.profile.target for device in node.devices} - TARGETS.keys()):
        notes.append(f"{', '.join(unknown)} has no built-in profile: give builds --write-profile's file.")
    if len({device.profile for device in node.devices}) > 1:
        notes.append("These GPUs have different profiles. A pack for this node needs each of them.")
    cache = settings.cache_dir()
    if not os.access(next(path for path in (cache, *cache.parents) if os.path.exists(path)), os.W_OK):
        notes.append(f"The cache, {cache}, cannot be written. What is built here is not kept in it.")
    return notes
