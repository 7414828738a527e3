"""What every server needs to start on the virtual GPU."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchext._imports import when_imported
from torchext.gpu import device
from torchext.gpu.properties import DEVICE_COUNT
from torchext.gpu.state import VirtualGpu
from torchext.libraries import traffic
from torchext.lookup.role import Role
from torchext.patching import MissingHookPoint, Patches, probing
from torchext.processes import send
from torchext.rehearsal import messages, variants

Patch = Callable[[Patches, Any], None]  # takes a module of the server's


@dataclass(frozen=True)
class Server:
    package: str
    variables: Mapping[str, str | None]
    options: Sequence[traffic.Options]  # of requests, beyond OpenAI's
    readers: Sequence[str]  # its files that read sampled tokens, only to pass them on
    patches: Mapping[str, Patch]  # by module
    patches_for_builds: Mapping[str, Patch]
    inputs: Sequence[traffic.Options] = ()  # adapters and images, known once it has read its command

    def install(self, patches: Patches, role: Role) -> None:
        """In each process of a command, once it has imported the package."""
        for name, value in self.variables.items():
            patches.set_variable(name, value)
        home = sys.modules[self.package].__path__[0]
        VirtualGpu.current.readers += tuple(os.path.join(home, each) for each in self.readers)
        device.offer(patches, DEVICE_COUNT)
        traffic.drive(patches, role, self.options, self.inputs)
        wanted = [*self.patches.items()]
        if role is Role.BUILD:
            variants.record(patches)
            wanted += self.patches_for_builds.items()
        for name, patch in wanted:
            when_imported(module := f"{self.package}.{name}", partial(self._attempt, patches, patch, module))

    def _attempt(self, patches: Patches, patch: Patch, module: str) -> None:
        try:
            with probing():
                patch(patches, sys.modules[module])
        except MissingHookPoint as error:
            VirtualGpu.current.note(f"torchext does not know this release of {self.package}: {error.message}")


def change_arguments(parsed: Namespace, changes: Mapping[str, Any]) -> None:
    """For a server's command line. From here on, the build waits for it to answer."""
    vars(parsed).update({name: value for name, value in changes.items() if name in parsed})
    send(messages.Serving())


def leave_rccl_alone(patches: Patches, module: Any) -> None:
    """Without the library, the server reduces through torch's process groups. Its graphs are the same."""

    def lacking(*_: Any) -> None:
        raise OSError("a virtual GPU has no RCCL")

    patches.set(module, "NCCLLibrary", lacking)
