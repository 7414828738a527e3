"""Turns the serving of Triton's compiles on and off, in this process and for its children."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torchext import settings
from torchext.compiler.identity import local_builds, triton_root
from torchext.patching import MissingHookPoint, Patches
from torchext.runtime import background
from torchext.runtime.probing import probing
from torchext.runtime.stats import warn_once
from torchext.store import Store
from torchext.targets import named_fleet, targets_of

if TYPE_CHECKING:
    from torchext.runtime.serving import Server

PathLike = str | os.PathLike[str]
Packs = PathLike | Iterable[PathLike]

# The innermost of each is in force, and an interceptor comes before any server.
_servers: list["Server"] = []
_interceptors: list[Callable[[Any, Any, Any], Any]] = []
_installed: Patches | None = None
_no_helper: MissingHookPoint | None = None  # why `_installed` does not serve Triton's C helper


class Hook:
    """Serving stays on until `disable()`, or until the end of a `with` block."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def disable(self) -> None:
        """Kernels that were served stay loaded, and children that were started stay served."""
        self._patches.undo()

    def __enter__(self) -> "Hook":
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def active() -> "Server | None":
    return _servers[-1] if _servers else None


def enable(packs: Packs | None = None, strict: bool | None = None) -> Hook:
    with Patches() as patches:
        switch_on(patches, packs, strict)
        return Hook(patches.keep())


def switch_on(patches: Patches, packs: Packs | None, strict: bool | None) -> bool:
    """False, after one warning, if this Triton cannot be served. Under `strict` that is an error."""
    strict = settings.flag(settings.STRICT) if strict is None else strict
    sources = (
        settings.packs() if packs is None else [packs] if isinstance(packs, str | os.PathLike) else [*packs]
    )
    inherited = {
        settings.ENABLE: "1",
        settings.STRICT: str(int(strict)),
        settings.PACKS: settings.join_packs(sources),
    }
    fleet, codegen = targets_of(named_fleet()), settings.codegen()
    triton_root()
    background.wait_at_exit()
    try:
        _install(patches)
    except MissingHookPoint as error:
        if strict:
            raise
        warn_once(f"this Triton cannot be served, so it compiles as usual: {error.message}")
        return False
    if _no_helper:
        if strict:
            raise _no_helper
        warn_once(f"this Triton compiles its C helper as usual: {_no_helper.message}")
    from torchext.runtime.serving import Server

    _push(patches, _servers, Server(Store.open(sources, strict=strict), strict, fleet, codegen))
    _warn_of_other_builds(_servers[-1].store)
    for name, value in inherited.items():
        patches.set_variable(name, value)
    return True


@contextmanager
def intercept(function: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """While open, each AMD `triton.compile` returns `function(src, target, options)`."""
    with Patches() as patches:
        _install(patches)
        _push(patches, _interceptors, function)
        yield


def _push(patches: Patches, stack: list[Any], item: Any) -> None:
    stack.append(item)
    patches.on_undo(lambda: stack.remove(item))


def _install(patches: Patches) -> None:
    global _installed, _no_helper
    if _installed is None:
        with probing(), Patches() as ours:
            from torchext.runtime import serving, triton_patches  # noqa: F401

            triton_patches.redirect_compile(ours, _serve)
            _no_helper = _attempt(triton_patches.serve_driver_helper, ours, _store, _records)
            # A strict node records nothing, so it can do without this one.
            if error := _attempt(triton_patches.record_every_config, ours, _records):
                warn_once(f"{triton_patches.ONLY_WINNERS}: {error.message}")
            _installed = ours.keep()
    patches.on_undo(_uninstall_if_unused)


def _attempt(patch: Callable[..., None], *arguments: Any) -> MissingHookPoint | None:
    """For a patch that kernels are served without."""
    try:
        with probing():
            patch(*arguments)
    except MissingHookPoint as error:
        return error
    return None


def _store() -> Store | None:
    return _servers[-1].store if _servers else None


def _records() -> bool:
    return bool(_servers) and not _servers[-1].strict


def _uninstall_if_unused() -> None:
    global _installed
    if _installed and not (_servers or _interceptors):
        _installed.undo()
        _installed = None


def _serve(src: Any, target: Any, options: Any) -> Any:
    if not _interceptors:
        return _servers[-1].compile(src, target, options)
    with probing():
        return _interceptors[-1](src, target, options)


def _warn_of_other_builds(store: Store) -> None:
    for pack in store.packs:
        if differences := pack.manifest.builds.differences(local_builds()):
            sides = "; ".join(
                f"{what} {theirs}, and this node has {ours}" for what, theirs, ours in differences
            )
            warn_once(f"expect misses: {pack.name} was built for {sides}. Build it in this node's image.")
