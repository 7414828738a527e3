"""What each process of a user's command does in place of a node's hook: it records, or it looks up."""

from torchext.building.compilers import count_compilers
from torchext.compiler.codegen import Codegen
from torchext.inductor.enabling import Hook, enable
from torchext.inductor.role import Role
from torchext.patching import Patches
from torchext.servers import joining
from torchext.serving import hook
from torchext.store import Store
from torchext.virtual import compiles


def record(store: Store, codegen: Codegen, any_size: bool) -> None:
    from torchext.virtual import recording

    recording.record(Patches(), store, codegen)
    joining.join(Role.BUILD, compiles.watch(Role.BUILD, any_size))


def look_up(pack: str) -> None:
    serve_from(pack)
    joining.join(Role.VERIFY, compiles.watch(Role.VERIFY, any_size=False))


def serve_from(pack: str) -> Hook:
    """As the gate does: a miss is counted, and it goes on to find the next."""
    count_compilers()
    serving = enable([pack], strict=False, skip_tracing=False)
    if hook.active() is None:
        enable([pack], strict=True)  # raises the reason
    return serving
