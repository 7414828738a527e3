"""Turns the serving of Triton's compiles on and off, in this process and for its children."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torchext import builders, needs, settings
from torchext.hooks import tracebacks
from torchext.job import queue
from torchext.job.compilers import count_compilers
from torchext.job.journal import forget_misses, warn_once
from torchext.patching import MissingHookPoint, Patches, probing
from torchext.store import Store
from torchext.targets import named_fleet, targets_of
from torchext.targets.installed import local_software, triton_root

if TYPE_CHECKING:
    from torchext.lookup.kernel import KernelServer
    from torchext.lookup.module import ModuleServer

PathLike = str | os.PathLike[str]
Packs = PathLike | Iterable[PathLike]

_servers: list["KernelServer"] = []
_installed: Patches | None = None
_no_helper: MissingHookPoint | None = None  # why `_installed` does not serve Triton's C helper


def active() -> "KernelServer | None":
    """The innermost server, unless a build is recording: that must see every kernel."""
    return max(reversed(_servers), key=lambda server: server.is_recorder, default=None)


def modules() -> "ModuleServer | None":
    return server.modules if (server := active()) else None


def serve_packs(patches: Patches, packs: Packs | None, strict: bool | None) -> None:
    """If this Triton cannot be served, that is one warning, or under `strict` an error."""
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
    queue.join()
    try:
        _install(patches)
    except MissingHookPoint as error:
        if strict:
            raise
        warn_once(f"this Triton cannot be served, so it compiles as usual: {error.message}")
        return
    if _no_helper:
        if strict:
            raise _no_helper
        warn_once(f"this Triton compiles its C helper as usual: {_no_helper.message}")
    from torchext.lookup.kernel import KernelServer

    store = Store.open(sources, strict=strict)
    serve(patches, KernelServer(store, strict, fleet, codegen))
    count_compilers(patches, strict and not any(server.is_recorder for server in _servers))
    if strict:
        tracebacks.patch(patches)
    _warn_of_other_software(store)
    for name, value in inherited.items():
        patches.set_variable(name, value)


def serve(patches: Patches, server: "KernelServer") -> None:
    """Each AMD `triton.compile` goes to `server`, until `patches` are undone."""
    _install(patches)
    _servers.append(server)
    patches.on_undo(lambda: _servers.remove(server))
    builders.install(patches, modules)


def _install(patches: Patches) -> None:
    global _installed, _no_helper
    if _installed is None:
        with probing(), Patches() as ours:
            from torchext.hooks import (
                triton_patches,
                winners,
            )
            from torchext.lookup import kernel  # noqa: F401

            triton_patches.redirect_compile(ours, active)
            _no_helper = _attempt(triton_patches.serve_driver_helper, ours)
            # A strict node records nothing, so it can do without this one.
            if error := _attempt(triton_patches.record_every_config, ours):
                warn_once(f"{needs.EVERY_CONFIG.without}: {error.message}", error.message)
            if error := _attempt(winners.patch, ours):
                warn_once(f"{needs.TRITON_WINNERS.without}: {error.message}", error.message)
            _installed = ours.keep()
    patches.on_undo(_uninstall_if_unused)


def _attempt(patch: Callable[[Patches, Any], None], patches: Patches) -> MissingHookPoint | None:
    """For a patch that kernels are served without."""
    try:
        with probing():
            patch(patches, active)
    except MissingHookPoint as error:
        return error
    return None


def _uninstall_if_unused() -> None:
    global _installed
    if _installed and not _servers:
        _installed.undo()
        _installed = None
        forget_misses()


def _warn_of_other_software(store: Store) -> None:
    """During an upgrade nodes get a pack for each build, so one whose sources another has is no fault."""
    others = {pack: pack.manifest.software.differences(local_software()) for pack in store.packs}
    labels = {pack: {each.label for each in pack.manifest.origin.contributions} for pack in store.packs}
    served = {label for pack in store.packs if not others[pack] for label in labels[pack]}
    for pack, differences in others.items():
        if differences and not (labels[pack] and labels[pack] <= served):
            sides = "; ".join(
                f"{what} {theirs}, and this node has {ours}" for what, theirs, ours in differences
            )
            warn_once(f"expect misses: {pack.name} was built for {sides}. Build it in this node's image.")
