"""What each process of a command does in place of a node's hook: it records, or it looks up."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchext.compiler.codegen import Codegen
from torchext.hooks import triton_hook
from torchext.hooks.enabling import enable
from torchext.libraries import on_import
from torchext.lookup.role import Role
from torchext.patching import Patches
from torchext.rehearsal import compiles
from torchext.rehearsal.command import Call, Command
from torchext.store import Store
from torchext.workloads import ModelSource

Workload = Callable[[Any], object]  # sends its graphs through the Dynamo backend that it is given


def record(store: Store, codegen: Codegen, any_size: bool, role: Role) -> None:
    from torchext.rehearsal import recording

    recording.record(Patches(), store, codegen)
    on_import.install_hooks(role, compiles.watch(role, any_size))


def look_up(pack: str) -> None:
    """A miss is counted, and it goes on to find the next."""
    enable([pack], strict=False, skip_tracing=False)
    if triton_hook.active() is None:
        enable([pack], strict=True)  # raises the reason
    on_import.install_hooks(Role.VERIFY, compiles.watch(Role.VERIFY, any_size=False))


def command_for(source: ModelSource | Command) -> Command:
    if isinstance(source, Command):
        return source
    return calling(partial(_call_model, source), source.label, source.options.serves_any_size)


def calling(workload: Workload, label: str, any_size: bool = False) -> Call:
    return Call.of(partial(_with_the_backend, workload), label, any_size)


def _call_model(source: ModelSource, backend: Any) -> None:
    from torchext.workloads.calling import call_model

    call_model(source, backend)


def _with_the_backend(workload: Workload) -> None:
    from torchext.hooks.backend import Backend

    workload(Backend.replacement)
