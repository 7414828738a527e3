"""What each process of a user's command does in place of a node's hook: it records, or it looks up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchext._imports import when_imported
from torchext.building.compilers import count_compilers
from torchext.compiler.codegen import Codegen
from torchext.inductor.enabling import Hook, enable
from torchext.inductor.role import Role
from torchext.job.misses import LEFT_TO_INDUCTOR, Miss
from torchext.needs import private
from torchext.patching import Patches
from torchext.processes import send
from torchext.serving import hook
from torchext.store import Store
from torchext.virtual import Worker, messages

_for_good = ExitStack()
_patches = Patches()


def record(store: Store, codegen: Codegen, any_size: bool) -> None:
    from torchext.virtual.recording import recording

    _for_good.enter_context(recording(store, codegen))
    _watch(Role.BUILD, any_size)


def serve_from(pack: str) -> Hook:
    """As the gate does: a miss is counted, and it goes on to find the next."""
    count_compilers()
    serving = enable([pack], strict=False)
    if hook.active() is None:
        enable([pack], strict=True)  # raises the reason
    return serving


def look_up(pack: str) -> None:
    serve_from(pack)

    def telling(original: Any) -> Any:
        def find(request: Any) -> Any:
            send(messages.Kernel(request.identity.key))
            return original(request)

        return find

    _patches.wrap(hook.active(), "look_up", telling)
    _watch(Role.VERIFY, any_size=False)


def count_stock_graph(name: str) -> None:
    Miss("graph", name, LEFT_TO_INDUCTOR, "it is compiled with no look-up").count()


def refuse_stock_graph(name: str) -> str:
    return f"the graph of {name} is not stored: it reaches Inductor through a backend of the program's own"


@contextmanager
def _compiling() -> Iterator[None]:
    send(messages.Compiling(True))
    try:
        yield
    finally:
        send(messages.Compiling(False))


def _watch(role: Role, any_size: bool) -> None:
    """Tells the build when this process compiles, and what."""

    def join_dynamo() -> None:
        from torchext.inductor import other_backends
        from torchext.inductor.backend import Backend
        from torchext.inductor.stored_graph import GraphLog

        log = GraphLog(lambda: Worker.current.timings, any_size)

        def on_stock(name: str) -> None:
            count_stock_graph(name) if role is Role.VERIFY else log.refusals.append(refuse_stock_graph(name))

        def telling(original: Any) -> Any:
            @contextmanager
            def install_callbacks(*args: Any, **kwargs: Any) -> Iterator[None]:
                with _compiling(), original(*args, **kwargs):
                    try:
                        yield
                    finally:
                        send(messages.Graphs(log.entries, log.refusals))
                        log.entries, log.refusals = [], []

            return install_callbacks

        Backend.replacement = other_backends.patch(_patches, Backend(role, log=log), on_stock)
        # Dynamo enters this for each frame, and AOTAutograd for a backward that it compiles late.
        _patches.wrap(private("_dynamo.callback").callback_handler, "install_callbacks", telling)

    _patches.wrap(hook.active(), "compile", _compiling())
    when_imported("torch._dynamo", join_dynamo)
