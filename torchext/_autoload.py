"""Turns the hook on in processes that inherit TORCHEXT_ENABLE.

torch calls `autoload` at every `import torch`, and vLLM and SGLang in every worker. So with the variable
unset it imports nothing, and with it set it only counts compilers until the program itself imports Triton.
"""

import os
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchext.lookup.module import ModuleServer

_once = threading.Lock()  # taken by the first call, and never released


def autoload() -> None:
    if "_TORCHEXT_VIRTUAL" in os.environ:  # this process belongs to a command that is being prebuilt
        from torchext.rehearsal.agent import start

        start(is_torch_imported=True)
        _await_builders()
        return
    if os.environ.get("TORCHEXT_ENABLE", "0") in ("", "0"):
        return
    import logging

    from torchext import settings
    from torchext._imports import when_imported
    from torchext.errors import UsageError
    from torchext.job.compilers import count_compilers
    from torchext.libraries.vllm.collector import postpone_full_collection
    from torchext.patching import Patches

    try:
        if settings.flag(settings.ENABLE) and _once.acquire(blocking=False):
            count_compilers(meanwhile := Patches(), settings.flag(settings.STRICT))
            when_imported("triton", meanwhile.undo)
            when_imported("triton", _enable)
            _await_builders()
            if "vllm" in sys.modules:  # it is importing torch
                postpone_full_collection()
            else:
                when_imported("vllm", postpone_full_collection)
    except UsageError as error:
        logging.getLogger("torchext").warning("torchext stays off: %s", error)


def _await_builders() -> None:
    """A program may build an extension before it imports Triton."""
    from torchext import builders
    from torchext.patching import Patches

    def modules() -> "ModuleServer | None":
        from torchext.hooks import triton_hook
        from torchext.targets.installed import package_root

        if package_root("triton"):
            import triton  # noqa: F401
        return triton_hook.modules()

    builders.install(Patches(), modules)


def _enable() -> None:
    from torchext import enable, settings
    from torchext.errors import StrictMiss, TorchextError
    from torchext.hooks import triton_hook
    from torchext.job.journal import warn_once
    from torchext.libraries import on_import
    from torchext.lookup.role import GraphLog, Role

    try:
        if triton_hook.active() is None and settings.flag(settings.ENABLE):
            enable()
        on_import.install_hooks(Role.NODE, GraphLog())
    except TorchextError as error:
        if settings.flag(settings.STRICT):
            # This runs inside an import, and libraries go on without Triton if that raises an Exception.
            raise StrictMiss(error.message, evidence=error.evidence, hint=error.hint) from None
        warn_once(f"Triton compiles as usual: {error}")
