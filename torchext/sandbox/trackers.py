"""Turns experiment trackers off. They could reach nothing, but would wait for that or end the command."""

import functools
import sys
from pathlib import Path
from typing import Any

from torchext._imports import when_imported
from torchext.patching import Patches

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "TRACKIO_SPACE_ID": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then listens on loopback alone
    "DO_NOT_TRACK": "1",
}


def variables(directory: Path) -> dict[str, str]:
    return {**_VARIABLES, "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db"}


def turn_off(patches: Patches) -> None:
    """In each Python process. An argument of `wandb.init` would outrank the variable."""

    def disabled(init: Any) -> Any:
        return functools.wraps(init)(lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))

    when_imported("wandb", lambda: patches.wrap(sys.modules["wandb"], "init", disabled))
