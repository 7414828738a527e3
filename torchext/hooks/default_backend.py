"""Plain `torch.compile` goes through our backend, so that a program need not name it."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch

from torchext import needs
from torchext.inductor.fleet import is_rocm_node
from torchext.patching import MissingHookPoint, Patches


def patch(patches: Patches) -> None:
    wrapper = getattr(torch, "_TorchCompileInductorWrapper", None)

    def serving(original: Any) -> Any:
        def call(self: Any, gm: Any, inputs: Any, **more: Mapping[str, Any] | None) -> Any:
            # AOTInductor's wrapper is a subclass.
            if type(self) is not wrapper or hasattr(self, "is_unserved") or not _can_serve():
                return original(self, gm, inputs, **more)
            from torchext.hooks.backend import Backend, unserved
            from torchext.lookup.role import Role

            stock = unserved(copy.copy(self))
            stock.config = {**self.config, **(more.get("config_patches") or {})}
            return Backend(Role.NODE)(gm, inputs, name=getattr(self, "name", None), stock=stock)

        return call

    if wrapper:
        patches.wrap(wrapper, "__call__", serving)


def _can_serve() -> bool:
    return is_rocm_node() and _can_store()


@functools.cache
def _can_store() -> bool:
    """Where torch cannot, kernels are still served, and a program that asked for no more hears nothing."""
    try:
        needs.GRAPHS.check()
    except MissingHookPoint:
        return False
    return True
