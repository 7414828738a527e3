"""Turns the hook on in processes that inherit TORCHEXT_ENABLE."""


def autoload() -> None:
    """Runs at every `import torch`."""
