"""Keeps Ray from looking beyond the command. The sandbox would refuse most of that, and report it."""

import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchext._imports import when_imported
from torchext.patching import Patches

_USAGE, _SERVICES = "ray._common.usage.usage_lib", "ray._private.services"


def confine(patches: Patches, variable: str) -> None:
    """In each Python process. Only the processes of this run have the same value of `variable`."""
    when_imported(_USAGE, lambda: _quieten(patches, sys.modules[_USAGE]))
    when_imported(_SERVICES, lambda: _hide_others(patches, sys.modules[_SERVICES], variable))


def _quieten(patches: Patches, usage: Any) -> None:
    """Even with its statistics off, Ray asks metadata servers for its cloud, and sends a report."""
    if hasattr(usage, "get_cloud_from_metadata_requests"):
        patches.set(usage, "get_cloud_from_metadata_requests", lambda: "unknown")
    if hasattr(usage, "UsageReportClient"):
        patches.set(usage.UsageReportClient, "report_usage_data", lambda *_: None)


def _hide_others(patches: Patches, services: Any, variable: str) -> None:
    """Ray looks for its cluster among all processes, and would find that of another profile's run."""
    if psutil := getattr(services, "psutil", None):

        def own(names: list[str]) -> Iterator[Any]:
            for each in psutil.process_iter([*names, "environ"]):
                if (each.info["environ"] or {}).get(variable) == os.environ[variable]:
                    yield each

        patches.set(services, "psutil", types.SimpleNamespace(**vars(psutil) | {"process_iter": own}))
