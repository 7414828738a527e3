"""Tests a node's GPUs at once, each in its own process, so that a fault or a hang can be reported."""

import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torchext import settings
from torchext.doctor.results import CheckResult
from torchext.errors import TorchextError
from torchext.loader.hip import Device
from torchext.processes import Child
from torchext.targets import PROFILES, TARGETS

_SECONDS = 600


def _run_checks(index: int) -> None:
    """With empty caches, so that the test builds what it runs and leaves nothing behind."""
    for variable in (settings.CACHE_DIR, "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = tempfile.mkdtemp()
    from torchext.doctor.selftest_checks import check_device

    check_device(index)


def check_devices(
    devices: Sequence[Device], run: Callable[[int], None] = _run_checks
) -> list[list[CheckResult]]:
    """Each device's results, which `run` sends from that device's process."""
    with ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(lambda device: _check(device, run), devices))


def _check(device: Device, run: Callable[[int], None]) -> list[CheckResult]:
    profile = device.profile
    if profile.target not in TARGETS:
        return [CheckResult("target", "skipped", f"{profile.target} has no built-in profile")]
    variables = {
        **dict.fromkeys([settings.PACKS, settings.STRICT]),
        settings.ARCHS: profile.name if profile.name in PROFILES else profile.target,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    results: dict[str, CheckResult] = {}
    try:
        with Child("the process").start(variables) as child:
            child.call(
                run, device.index, on_message=lambda new: results.update({new.check: new}), total=_SECONDS
            )
    except TorchextError as error:
        name = next((name for name, result in results.items() if result.status == "started"), "process")
        results[name] = CheckResult(name, "failed", "\n".join([error.message, *error.evidence]))
    return list(results.values())
