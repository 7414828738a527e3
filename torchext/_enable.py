"""`torchext.enable`: the Triton hook, with Inductor's side of it once Inductor is in use."""

from torchext._imports import when_imported
from torchext.patching import Patches
from torchext.runtime import hook


def enable(packs: hook.Packs | None = None, strict: bool | None = None) -> hook.Hook:
    """Serve every Triton compile for an AMD GPU, in this process and its children, from packs and the cache.

    `packs` are paths, URLs or read-only caches, and default to TORCHEXT_PACKS. With `strict`, which defaults
    to TORCHEXT_STRICT, a miss raises `StrictMiss`. The result has `disable()` and is a context manager.
    """
    with Patches() as patches:
        attached = Patches()
        patches.on_undo(attached.undo)
        if hook.switch_on(patches, packs, strict):
            patches.on_undo(when_imported("torch._inductor.async_compile", lambda: _join_inductor(attached)))
        return hook.Hook(patches.keep())


def _join_inductor(attached: Patches) -> None:
    from torchext.inductor.attach import attach

    detach = attach()
    # An enclosing enable() takes over again, with its own strictness.
    attached.on_undo(lambda: attach() if hook.active() else detach())
