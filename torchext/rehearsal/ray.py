"""Patch: a Ray cluster that the command starts is one node, whose GPUs are the virtual ones."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torchext._imports import when_imported
from torchext.errors import UnsupportedError
from torchext.gpu import amdsmi
from torchext.gpu.properties import DEVICE_COUNT
from torchext.patching import Patches

_AMD, _GROUPS = "ray._private.accelerators.amd_gpu", "ray.util.placement_group"


def install(patches: Patches, count: Callable[[], int], fail: Callable[[Exception], NoReturn]) -> None:
    """For when Ray is imported. `count` gives the node's GPUs."""
    # Ray finds out which GPUs there are while it is being imported.
    when_imported(_AMD, lambda: _offer_gpus(patches, sys.modules[_AMD], count), at_once=True)
    when_imported(_GROUPS, lambda: _refuse_more(patches, sys.modules[_GROUPS], fail))


def _offer_gpus(patches: Patches, module: Any, count: Callable[[], int]) -> None:
    answers: dict[str, Callable[[], object]] = {
        "get_current_node_num_accelerators": count,
        "_get_amd_device_ids": lambda: [amdsmi.amdsmi_get_gpu_asic_info(0)["device_id"]],
        # Ray's own refuses ROCR_VISIBLE_DEVICES, which must go on hiding this machine's GPUs.
        "get_visible_accelerator_ids_env_var": lambda: "HIP_VISIBLE_DEVICES",
    }
    for name in answers.keys() & vars(manager := module.AMDGPUAcceleratorManager).keys():
        patches.set(manager, name, staticmethod(answers[name]))


def _refuse_more(patches: Patches, groups: Any, fail: Callable[[Exception], NoReturn]) -> None:
    """Ray would wait for ever for more nodes."""

    def checking(validate: Any) -> Any:
        def check(bundles: list[dict[str, float]], *args: Any, **kwargs: Any) -> Any:
            result, ray = validate(bundles, *args, **kwargs), sys.modules["ray"]
            wanted = round(sum(bundle.get("GPU", 0) for bundle in bundles), 4)
            if ray.is_initialized() and wanted > (there := ray.cluster_resources().get("GPU", 0)):
                fail(
                    UnsupportedError(
                        f"the job asks Ray for {wanted:g} GPUs, and its virtual node has {there:g}",
                        hint=f"--gpus gives it up to {DEVICE_COUNT}; build a larger job with fewer workers, "
                        "and record a real run if its graphs depend on their number",
                    )
                )
            return result

        return check

    if "validate_placement_group" in vars(groups):
        patches.wrap(groups, "validate_placement_group", checking)
