"""In a process of a user's command: every graph goes to one backend, and the build hears of each compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchext._imports import when_imported
from torchext.gpu.state import VirtualGpu
from torchext.hooks import triton_hook
from torchext.lookup.role import GraphLog, Role
from torchext.needs import private
from torchext.patching import Patches
from torchext.processes import send
from torchext.rehearsal import messages

_patches = Patches()


@contextmanager
def _compiling() -> Iterator[None]:
    send(messages.Compiling(True))
    try:
        yield
    finally:
        send(messages.Compiling(False))


def tell_of_frame(why: str) -> None:
    send(messages.Traced(why))


def _watch_modules() -> None:
    def announcing(original: Any) -> Any:
        def build(request: Any, *args: Any) -> Any:
            send(messages.Building(request.label, is_done=False))
            with _compiling():
                built = original(request, *args)
            send(messages.Building(request.label, is_done=True))
            return built

        return build

    def use(kind: str, key: str) -> None:
        send(messages.Kernel(key))
        send(messages.Decision(kind, key))

    modules = triton_hook.modules()
    _patches.set(modules, "is_rehearsal", True)
    _patches.set(modules, "use", use)
    _patches.set(modules, "note", lambda text: send(messages.Note(text)))
    _patches.wrap(modules, "build", announcing)


def watch(role: Role, any_size: bool) -> GraphLog:
    @contextmanager
    def watching() -> Iterator[None]:
        with _compiling():
            try:
                yield
            finally:
                send(messages.Graphs(log.entries, log.refusals))
                log.entries, log.refusals = [], []

    log = GraphLog(lambda: VirtualGpu.current.timings, watching, any_size, traced=tell_of_frame)

    def on_dynamo() -> None:
        from torchext.hooks import other_backends
        from torchext.hooks.backend import Backend

        def telling(original: Any) -> Any:
            @contextmanager
            def install_callbacks(*args: Any, **kwargs: Any) -> Iterator[None]:
                with watching(), original(*args, **kwargs):
                    yield

            return install_callbacks

        Backend.replacement = other_backends.patch(_patches, Backend(role, log=log))
        # Dynamo enters this for each frame, and AOTAutograd for a backward that it compiles late.
        _patches.wrap(private("_dynamo.callback").callback_handler, "install_callbacks", telling)

    def announcing(original: Any) -> Any:
        def find(request: Any) -> Any:
            send(messages.Kernel(request.identity.key))
            return original(request)

        return find

    _watch_modules()
    _patches.wrap(triton_hook.active(), "find", announcing)
    _patches.wrap(triton_hook.active(), "compile", _compiling())
    when_imported("torch._dynamo", on_dynamo)
    return log
