"""`torchext.enable`: the Triton hook, with Inductor's side of it once Inductor is in use."""

from torchext import needs, settings
from torchext._imports import when_imported
from torchext.hooks import aoti, cached_kernels, compile_pool, templates, traces, triton_hook, tuning
from torchext.lookup.role import GraphLog, Role
from torchext.patching import Patches

_inductors, _dynamos = Patches(), Patches()
_hooks: list["Hook"] = []


class Hook:
    """Serving stays on until `disable()`, or until the end of a `with` block."""

    def __init__(self, patches: Patches) -> None:
        self._patches, self._is_on = patches, True
        _hooks.append(self)

    def disable(self) -> None:
        """Kernels that were served stay loaded, and children that were started stay served."""
        self._is_on = False
        while _hooks and not _hooks[-1]._is_on:  # a later one's patches lie on top of these
            _hooks.pop()._patches.undo()

    def __enter__(self) -> "Hook":
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def enable(
    packs: triton_hook.Packs | None = None, strict: bool | None = None, skip_tracing: bool | None = None
) -> Hook:
    """Serve every Triton compile for an AMD GPU, in this process and its children, from packs and the cache.

    `packs` are paths, URLs or read-only caches, and default to TORCHEXT_PACKS. With `strict`, which defaults
    to TORCHEXT_STRICT, a miss raises `StrictMiss`. With `skip_tracing`, or TORCHEXT_SKIP_TRACING,
    stored frames take the place of Dynamo's traces. The result has `disable()` and is a context manager.
    """
    skip_tracing = settings.flag(settings.SKIP_TRACING) if skip_tracing is None else skip_tracing
    with Patches() as patches:
        patches.on_undo((afterwards := Patches()).undo)

        def join_inductor() -> None:
            _patch_inductor()
            afterwards.on_undo(_patch_inductor)  # an enclosing enable() takes over, with its own strictness

        def join_dynamo() -> None:
            _patch_dynamo()
            afterwards.on_undo(_patch_dynamo)

        def join_torch() -> None:
            from torchext.hooks import default_backend

            default_backend.patch(afterwards)

        triton_hook.serve_packs(patches, packs, strict)
        if triton_hook.active():
            patches.on_undo(when_imported("torch", join_torch))
            patches.set_variable(settings.SKIP_TRACING, "1" if skip_tracing else None)
            patches.on_undo(when_imported("torch._dynamo", join_dynamo))
        patches.on_undo(when_imported("torch._inductor.async_compile", join_inductor))
        return Hook(patches.keep())


def _patch_dynamo() -> None:
    global _dynamos
    _dynamos.undo()
    if (server := triton_hook.active()) is None:
        return
    with Patches() as patches:
        if (settings.flag(settings.SKIP_TRACING) or server.tunes) and needs.FRAMES.is_available():
            from torchext.hooks import dynamo
            from torchext.inductor import imports

            dynamo.patch(patches, Role.NODE, GraphLog())
            imports.patch(patches)
        elif not server.is_recorder and needs.TRACES.is_available():
            traces.count_needless(patches, server.store)
        traces.collect_seldom(patches)
        _dynamos = patches.keep()


def _patch_inductor() -> None:
    """For the active server, if any: every kernel reaches it, and every strict miss its caller."""
    global _inductors
    _inductors.undo()
    if (server := triton_hook.active()) is None or server.is_recorder:
        return
    features = {
        needs.COMPILE_PROCESSES: compile_pool.patch,
        needs.WARM_RECORDING: cached_kernels.patch,
        needs.WINNERS: tuning.patch,
        needs.AOTI_KERNELS: aoti.patch,
    }
    with Patches() as patches:
        for feature, patch in features.items():
            if feature.is_available(server.strict):
                patch(patches)
        if server.strict:
            patches.on_undo((later := Patches()).undo)

            def join_templates() -> None:
                needs.STRICT_TEMPLATES.check()
                templates.patch(later)

            patches.on_undo(when_imported("torch._inductor.select_algorithm", join_templates))
        _inductors = patches.keep()
