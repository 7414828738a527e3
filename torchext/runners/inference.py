"""vLLM and SGLang: the hook, AITER's switches and RCCL's channels."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from torchext import _autoload, settings
from torchext.errors import UsageError
from torchext.runners.model import Plan, Request, Runner, Variable
from torchext.runners.rccl import advise_channels
from torchext.runners.registry import Packs, choose_packs
from torchext.runners.system import USUAL_NODE, System, describe, detect, find_program
from torchext.targets import Profile
from torchext.targets.installed import package_root

_AITER_TARGETS = ("gfx942", "gfx950")
_PLUGIN = "torchext"  # our name in both servers' entry-point groups


@dataclass(frozen=True)
class Installation:
    program: str | None
    importable: bool  # by this Python
    aiter: bool


class _InferenceRunner(Runner[Installation]):
    name: ClassVar[str]
    example: ClassVar[str]
    aiter_switch: ClassVar[str]
    aiter_parts: ClassVar[dict[str, str]] = {}
    plugin_list: ClassVar[str]

    def detect(self, request: Request, system: System) -> Installation:
        return Installation(
            find_program(self.name, system), bool(package_root(self.name)), bool(package_root("aiter"))
        )

    def plan(self, request: Request, system: System, found: Installation) -> Plan:
        if not request.args:
            raise UsageError(
                f"there are no arguments for {self.name}",
                hint=f"torchext run {self.name} -- {self.example}",
            )
        plan = self.configure(request, system, found)
        plan.command = [found.program or self.name, *request.args]
        if not found.program:
            plan.lack(f"the {self.name} program", f"install {self.name}'s ROCm build in this environment")
        elif not found.importable:
            plan.warnings.append(
                f"{found.program} belongs to another Python, which serves packs only if it has torchext too"
            )
        return plan

    def configure(self, request: Request, system: System, found: Installation) -> Plan:
        """The part of the plan that holds however the server is started."""
        plan = Plan(system)
        plan.serve(request)
        self._advise_aiter(plan, found.aiter)
        advise_channels(plan, system.gpus)
        allowed = system.setting(self.plugin_list)
        if allowed and _PLUGIN not in _items(allowed):
            plan.warnings.append(
                f"{self.plugin_list} leaves out {_PLUGIN}, so the hook rests on torch's own autoload alone"
            )
        return plan

    def _advise_aiter(self, plan: Plan, installed: bool) -> None:
        system = plan.system
        if not system.gpus:
            plan.notes.append("no AMD GPU is visible, so AITER and RCCL are left alone; see --arch")
            return
        others = tuple(gpu for gpu in system.gpus if gpu.target not in _AITER_TARGETS)
        if others:
            obstacle = f"AITER supports {' and '.join(_AITER_TARGETS)}, not {describe(others)}"
        else:
            obstacle = "" if installed or system.assumed else "the aiter package is not installed"
        value = plan.advise(
            self.aiter_switch, "0" if obstacle else "1", obstacle or "AITER supports this GPU"
        )
        if str(value).lower() not in ("1", "true"):
            return
        if obstacle:
            plan.warnings.append(f"{self.aiter_switch} is on as you set it, though {obstacle}")
        elif not installed:
            plan.lack("the aiter package", f"install ROCm's AITER, or set {self.aiter_switch}=0")
        for part, work in self.aiter_parts.items():
            plan.advise(f"{self.aiter_switch}_{part}", "1", f"AITER's kernels for {work}")
        plan.advise("AITER_ENABLE_VSKIP", "0", "users report crashes in AITER's MoE kernels that 0 cures")


class Vllm(_InferenceRunner):
    """Run vLLM on top of packs, with AITER and RCCL set for the GPU."""

    name = "vllm"
    example = "serve MODEL"
    aiter_switch = "VLLM_ROCM_USE_AITER"
    aiter_parts: ClassVar = {
        "MOE": "mixture-of-experts layers",
        "MHA": "attention",
        "RMSNORM": "RMSNorm",
        "LINEAR": "linear layers",
    }
    plugin_list = "VLLM_PLUGINS"

    def configure(self, request: Request, system: System, found: Installation) -> Plan:
        plan = super().configure(request, system, found)
        name = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
        prefixes = dict.fromkeys([*_items(system.setting(name) or ""), "TORCHEXT_", "AITER_"])
        plan.set(name, ",".join(prefixes), "vLLM passes only listed prefixes to its Ray workers")
        return plan


class Sglang(_InferenceRunner):
    """Run SGLang on top of packs, with AITER and RCCL set for the GPU."""

    name = "sglang"
    example = "serve --model-path MODEL"
    aiter_switch = "SGLANG_USE_AITER"
    plugin_list = "SGLANG_PLUGINS"


_SERVERS = {server.name: server for server in (Vllm(), Sglang())}


@dataclass(frozen=True)
class Status:
    rocm: bool  # ROCm's runtime is installed, on the system or inside torch's wheel
    gpus: tuple[Profile, ...]
    aiter: bool
    variables: dict[str, Variable]  # `value` is what this process has now

    @property
    def differing(self) -> list[str]:
        """The variables that are not set as advised."""
        return [name for name, item in self.variables.items() if item.value != item.advised]


def apply(server: str = "vllm", *, packs: Packs = (), strict: bool = False) -> Plan:
    """Sets in this process what `torchext run SERVER` sets for its child. Call it before the import."""
    plan, _ = _configure(server, packs, strict)
    late = f"{server} is already imported and may have read its settings; call apply() before importing it"
    for message in [*([late] if server.lower() in sys.modules else []), *plan.warnings]:
        warnings.warn(message, stacklevel=2)
    os.environ.update(plan.environ)
    _autoload.autoload()
    return plan


def status(server: str = "vllm") -> Status:
    """What this process has set, against what is advised for its GPUs."""
    plan, found = _configure(server, (), strict=False)
    system = plan.system
    variables = {name: replace(item, value=system.setting(name)) for name, item in plan.variables.items()}
    return Status(_has_rocm(system), system.gpus, found.aiter, variables)


def variables_for(command: Sequence[str], profile: Profile) -> dict[str, str]:
    """What `torchext run SERVER` sets for the server that `command` starts, on a node of these GPUs."""
    if (server := _SERVERS.get(os.path.basename(command[0]))) is None:
        return {}
    system = System((profile,) * USUAL_NODE, environ=dict(os.environ))
    plan = server.configure(Request(), system, server.detect(Request(), system))
    return {name: value for name, value in plan.environ.items() if name != settings.ENABLE}


def _configure(name: str, packs: Packs, strict: bool) -> tuple[Plan, Installation]:
    server = _SERVERS.get(name.lower())
    if server is None:
        raise UsageError(f"unknown server {name!r}", hint="choose vllm or sglang")
    system = detect()
    request = Request(packs=choose_packs(packs, system), strict=strict)
    found = server.detect(request, system)
    return server.configure(request, system, found), found


def _has_rocm(system: System) -> bool:
    homes = [
        Path(system.setting("ROCM_PATH") or "/opt/rocm"),
        *map(package_root, ("torch", "_rocm_sdk_core")),
    ]
    return any(home and any(home.glob("lib/libamdhip64.so*")) for home in homes)


def _items(listed: str) -> list[str]:
    return [item.strip() for item in listed.split(",") if item.strip()]
