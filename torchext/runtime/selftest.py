"""Tests a node's GPUs at once, each in its own process, so that a fault or a hang can be reported."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchext import settings
from torchext.processes import describe_exit
from torchext.runtime.hip import Device
from torchext.targets import PROFILES, TARGETS

_SECONDS = 600
_LINES_OF_OUTPUT = 8


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""


def check_devices(
    devices: Sequence[Device], command: Callable[[int, Path], list[str]]
) -> list[list[Outcome]]:
    """Each device's outcomes. `command` gives the process that checks one device and logs to a file."""
    with (
        tempfile.TemporaryDirectory(prefix="torchext-", ignore_cleanup_errors=True) as directory,
        ThreadPoolExecutor(len(devices)) as pool,
    ):
        return list(pool.map(lambda device: _check(device, command, Path(directory)), devices))


def _check(device: Device, command: Callable[[int, Path], list[str]], directory: Path) -> list[Outcome]:
    if device.profile.target not in TARGETS:
        return [Outcome("target", "skipped", f"{device.profile.target} has no built-in profile")]
    log, output = directory / f"{device.index}.jsonl", directory / f"{device.index}.out"
    log.touch()
    # A file, not a pipe: a stray grandchild cannot keep the report waiting.
    with output.open("wb") as file:
        try:
            status = subprocess.call(
                command(device.index, log),
                env=_environment(device, directory),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                timeout=_SECONDS,
            )
            ending = describe_exit(status) if status else None
        except subprocess.TimeoutExpired:
            ending = f"did not finish in {_SECONDS} s"
    logged = (Outcome(**json.loads(line)) for line in log.read_text("utf-8").split("\n")[:-1])
    outcomes = {outcome.check: outcome for outcome in logged}
    unfinished = next((name for name, outcome in outcomes.items() if outcome.status == "started"), None)
    if ending or unfinished or not outcomes:
        last_words = output.read_text("utf-8", errors="replace").splitlines()[-_LINES_OF_OUTPUT:]
        name = unfinished or "process"
        outcomes[name] = Outcome(
            name, "failed", "\n".join([f"the process {ending or 'ended early'}", *last_words])
        )
    return list(outcomes.values())


def _environment(device: Device, directory: Path) -> dict[str, str]:
    """Empty caches and no packs, so that the test builds what it runs and leaves nothing behind."""
    hidden = (settings.PACKS, settings.STRICT, settings.ENABLE)
    return {
        **{name: value for name, value in os.environ.items() if name not in hidden},
        settings.ARCHS: device.profile.name if device.profile.name in PROFILES else device.profile.target,
        settings.CACHE_DIR: str(directory / "torchext"),
        "TRITON_CACHE_DIR": str(directory / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
