"""Torch's private modules, for code that must outlive their renaming."""

from importlib import import_module
from typing import Any

from torchext.patching import MissingHookPoint


def private(name: str) -> Any:
    """The module `torch.<name>`."""
    try:
        return import_module(f"torch.{name}")
    except ModuleNotFoundError as error:
        if not f"torch.{name}.".startswith(f"{error.name}."):
            raise
        raise MissingHookPoint(
            f"torch.{name} does not exist in this release",
            hint="use a torch release that this torchext supports",
        ) from None
