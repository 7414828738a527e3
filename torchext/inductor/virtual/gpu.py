"""Installs the virtual GPU's patch groups in order, and checks that each took effect."""

import importlib
from typing import Any

from torchext.compiler.identity import triton_root
from torchext.inductor.virtual import native
from torchext.inductor.virtual.properties import DeviceProperties, was_read
from torchext.patching import Patches
from torchext.targets import Profile

# Each has install(patches) and check(profile). The first two come before Dynamo and Inductor are
# imported, since those read torch.version.hip and bind torch.cuda's functions when they load.
_GROUPS = ("device", "hooks", "operators", "attention", "driver", "launches")


def _group(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def install(first: Profile) -> None:
    """Everything that is the same for all profiles, in a process that has not imported torch."""
    triton_root()  # says what to install if there is none
    native.set_device(DeviceProperties.of(first))  # c10 counts the devices once, perhaps at import
    with Patches() as patches:
        for name in _GROUPS:
            _group(name).install(patches)
        patches.keep()
    _warm_up()


def _warm_up() -> None:
    """Import and hash once what every worker would otherwise import and hash for itself."""
    from torch._inductor import codecache, compile_fx  # noqa: F401
    from torch._inductor.runtime.triton_compat import triton_key

    codecache.torch_key()
    triton_key()


def profile_was_read() -> bool:
    """Whether anything in this process may have settled on the first profile."""
    return was_read() or bool(native.library().torchext_properties_were_read())


def activate(profile: Profile) -> None:
    """Become a GPU of `profile`, which must be the current worker's."""
    native.set_device(DeviceProperties.of(profile))
    for name in _GROUPS:
        _group(name).check(profile)
