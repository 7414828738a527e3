"""A kernel or a graph that was not in the store, and why. `stats()` counts misses by these words."""

import logging
from dataclasses import dataclass

from torchext.job import journal

NEVER_SEEN = "never seen"
DAMAGED = "damaged"
OTHER_OPTION = "other option"
# Kernels only
NO_SUCH_TARGET = "no such target"
OTHER_SPECIALISATION = "other specialisation"
OTHER_SOURCE = "other source"
OTHER_TRITON_BUILD = "other Triton build"
LEFT_TO_TRITON = "left to Triton"
# Graphs only
OTHER_MODEL = "other model"
OTHER_DTYPE = "other dtype"
OTHER_SHAPE = "other shape"
OTHER_INPUT = "other input"
OUTSIDE_GUARDS = "outside its guards"
OTHER_GPU = "other GPU"
OTHER_SOFTWARE = {"torch": "other torch", "Triton": "other Triton", "Python": "other Python"}
OTHER_LAYOUT = "other layout"
OTHER_DEVICE = "other device"
OTHER_CPU = "other CPU"
UNSTORABLE = "cannot be stored"


@dataclass(frozen=True)
class Miss:
    kind: str  # "kernel" or "graph"
    name: str
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.reason}" + (f" ({self.detail})" if self.detail else "")

    def count(self) -> None:
        logging.getLogger("torchext").info("torchext: missed %s", self)
        journal.write("miss", self.kind, self.name, self.reason, self.detail)
