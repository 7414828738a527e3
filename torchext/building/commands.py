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
from torchext.rehearsal import compiles, lengths
from torchext.store import Store
from torchext.workloads import ModelSource


def record(store: Store, codegen: Codegen, any_size: bool, role: Role) -> None:
    from torchext.rehearsal import recording

    recording.record(Patches(), store, codegen)
    on_import.install_hooks(role, compiles.watch(role, any_size))
    lengths.compare_with_other_ranks()


def look_up(pack: str) -> None:
    """A miss is counted, and it goes on to find the next."""
    enable([pack], strict=False, skip_tracing=False)
    if triton_hook.active() is None:
        enable([pack], strict=True)  # raises the reason
    on_import.install_hooks(Role.VERIFY, compiles.watch(Role.VERIFY, any_size=False))
    lengths.compare_with_other_ranks()


def call_with_the_backend(workload: Callable[[Any], object]) -> None:
    """`workload` sends its graphs through the Dynamo backend that it is given."""
    from torchext.hooks.backend import Backend

    workload(Backend.replacement)


def call_model(source: ModelSource) -> None:
    from torchext.workloads import calling

    call_with_the_backend(partial(calling.call_model, source))
