"""Torch's private modules, for code that must outlive their renaming."""

from importlib import import_module
from typing import Any

from torchext.needs import Feature
from torchext.patching import MissingHookPoint
from torchext.runtime.stats import warn_once


def private(name: str) -> Any:
    """The module `torch.<name>`."""
    return import_module(f"torch.{name}")


def is_available(feature: Feature, strict: bool = False) -> bool:
    """False, after one warning, where this release lacks it. If `strict` rests on it, that is an error."""
    try:
        feature.check()
    except MissingHookPoint as error:
        if strict and feature.for_strict:
            raise
        warn_once(f"{feature.without}: {error.message}")
        return False
    return True
