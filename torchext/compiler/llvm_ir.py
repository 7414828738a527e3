"""One target's LLVM IR with what is needed to compile and launch it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchext.bundle import Launch, Signature


@dataclass(frozen=True)
class LlvmIr:
    text: str
    target: str
    launch: Launch
    signature: Signature
    options: Mapping[str, Any]  # Triton's, in their portable form
    metadata: Mapping[str, Any] = field(default_factory=dict)  # what Triton's stages found, for its launcher
