"""What a GPU's process tells the self-test of each check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["started", "passed", "failed", "skipped"]
    detail: str = ""
