"""An adapter for each library that builds modules at run time. It describes a call as a `Request`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from torchext._imports import when_imported
from torchext.job.journal import warn_once
from torchext.patching import MissingHookPoint, Patches, probing

if TYPE_CHECKING:
    from torchext.lookup.module import ModuleServer

Active = Callable[[], "ModuleServer | None"]

_ADAPTERS = {
    "torch.utils.cpp_extension": "cpp_extension",
    "torch._inductor.codecache": "inductor_cpp",
    "aiter.jit.core": "aiter_modules",
    "csrc.cpp_itfs.utils": "aiter_templates",
    "flydsl.compiler.jit_function": "flydsl",
    "sglang.kernels.jit.utils.compile.loader": "sglang",
}
_installed: list[Active] = []


def install(patches: Patches, active: Active) -> None:
    """Each library is patched when the program imports it, until `patches` are undone."""

    def adapt(library: str) -> None:
        try:
            with probing(), Patches() as ours:
                import_module(f"{__name__}.{_ADAPTERS[library]}").patch(ours, import_module(library), active)
                later.on_undo(ours.keep().undo)
        except MissingHookPoint as error:  # its compiler then counts as any other
            warn_once(f"{library} builds its modules as usual: {error.message}")

    if not _installed:
        _installed.append(active)
        patches.on_undo(_installed.clear)
        patches.on_undo((later := Patches()).undo)
        for library in _ADAPTERS:
            at_once = not library.startswith("torch.")  # AITER builds a module while it is being imported
            patches.on_undo(when_imported(library, partial(adapt, library), at_once=at_once))
