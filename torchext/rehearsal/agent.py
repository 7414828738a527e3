"""Makes one process of a command a virtual GPU, part by part as it imports torch, Triton and Inductor.

Nothing is imported earlier than the program would: those modules read variables that it may set on its way.
"""

import os
import pickle
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torchext._imports import when_imported
from torchext.gpu import amdsmi, native, startup
from torchext.gpu.properties import DEVICE_COUNT, DeviceProperties
from torchext.gpu.state import VirtualGpu
from torchext.job.compilers import count_compilers
from torchext.needs import private
from torchext.patching import Patches
from torchext.processes import ask, report_to, send
from torchext.rehearsal import messages, ray
from torchext.sandbox import layers, trackers
from torchext.sandbox.ray import confine
from torchext.targets.installed import local_software

_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_RAYS_WORKER = "RAY_RAYLET_PID"
_patches = Patches()


class _Connected(VirtualGpu):
    """Other ranks are reached through the supervisor."""

    tell, ask = staticmethod(send), staticmethod(ask)


@dataclass
class _Reporter(_Connected):
    """Tells everything at once, since the build may end this process at any time."""

    limit: int | None = None  # of steps
    stepped: Any = None  # an optimizer whose step is yet to be counted
    steps: dict[int, int] = field(default_factory=dict)  # by optimizer

    def count_step(self) -> None:
        """Several optimizers may share a step. It stops when all have taken the last, or one goes on."""
        optimizer, self.stepped = id(self.stepped), None
        self.steps[optimizer] = steps = self.steps.get(optimizer, 0) + 1
        self.reads.clear()
        send(messages.Step(steps))
        if self.limit and (steps > self.limit or min(self.steps.values()) == self.limit):
            _stop(f"it reached --steps {self.limit}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            send(messages.Note(text))
        super().note(text)

    def reach(self, used: int) -> None:
        if self.stepped is not None:
            self.count_step()
        if used > self.peak:
            send(messages.Peak(used))
        super().reach(used)

    def leave_loop(self, place: str) -> None:
        _stop(f"{place} kept reading values that a virtual GPU does not have")


def start(is_torch_imported: bool = False) -> None:
    """Before the program runs, or else, if it has changed PYTHONPATH, at the end of `import torch`."""
    if hasattr(VirtualGpu, "current"):
        return
    given = messages.assignment()
    report_to(given.address)
    if given.function:  # `call_main` tells its notes and its peak at the end
        VirtualGpu.current = gpu = _Connected(given.profile, given.label, given.shared)
    else:
        VirtualGpu.current = gpu = _Reporter(given.profile, given.label, given.shared, limit=given.steps)
    native.set_device(DeviceProperties.of(gpu.profile))
    sys.modules["amdsmi"] = amdsmi
    trackers.turn_off(_patches)
    confine(_patches, messages.ASSIGNMENT)
    ray.install(_patches, lambda: _count_gpus(is_launcher=True), _fail)
    layers.patch_safetensors(_patches)
    if given.counts_compilers:  # also those that this machine lacks, or that its keeper cannot see
        count_compilers(_patches, strict=False)

    # A module that it names would be imported within `import torch`, too early to see this GPU.
    logs = None if is_torch_imported else os.environ.pop("TORCH_LOGS", None)

    def on_torch() -> None:
        from torchext.gpu import collectives
        from torchext.rehearsal import torchrun

        gpu.gpus = _count_gpus()
        _install([name for name in startup.GROUPS if name not in ("driver", "launches")])
        collectives.install(_patches)
        when_imported("torch.distributed.launcher.api", lambda: torchrun.install(_patches, given.rank))
        if isinstance(gpu, _Reporter):
            _count_steps(gpu)
        if logs:
            os.environ["TORCH_LOGS"] = logs
            private("_logging")._init_logs()

    def on_triton() -> None:
        import torch  # noqa: F401

        _install(["driver"])
        send(messages.Started(local_software()))
        pickle.loads(given.serve)()

    def on_inductor() -> None:
        _install(["launches"])
        startup.check(gpu)

    if is_torch_imported:
        on_torch()
    else:
        when_imported("torch", on_torch)
    when_imported("triton", on_triton)
    when_imported("torch._inductor.async_compile", on_inductor)


def _install(names: Sequence[str]) -> None:
    for group in startup.groups(names):
        group.install(_patches)


def _count_gpus(is_launcher: bool = False) -> int:
    """With several, a plain script may wrap its model in DataParallel. So it gets one, unless it is told."""
    visible = next(filter(None, map(os.environ.get, _VISIBLE)), None)
    # Ray Train shows each worker the others' GPUs, but only after that worker has imported torch.
    if visible and not (_RAYS_WORKER in os.environ and "ray.train" in sys.modules):
        return min(len(visible.split(",")), DEVICE_COUNT)
    is_torchrun = any(Path(word).name in ("torchrun", "torch.distributed.run") for word in sys.orig_argv[:4])
    is_worker = "LOCAL_RANK" in os.environ or _RAYS_WORKER in os.environ
    return messages.assignment().gpus or (DEVICE_COUNT if is_launcher or is_torchrun or is_worker else 1)


def _count_steps(gpu: _Reporter) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from torchext.gpu.stand_ins import leave_untraced

    def hook(optimizer: Any, *_: Any) -> None:
        gpu.stepped = optimizer
        # A compiled step must make the graphs that it makes on a node. All it does here is that assignment.
        if not torch.compiler.is_dynamo_compiling():
            gpu.count_step()

    register_optimizer_step_post_hook(leave_untraced(hook))


def _fail(error: Exception) -> NoReturn:
    send(error)
    _stop(str(error))


def _stop(why: str) -> NoReturn:
    """An exception would run the program's handlers, which save checkpoints and retry."""
    sys.stdout.flush()
    send(messages.Stop(why))
    while True:
        threading.Event().wait()
