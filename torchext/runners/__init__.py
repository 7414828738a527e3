"""Runs servers and training jobs on top of packs. Nothing here imports torch or touches a GPU.

A runner detects what it needs, makes a `Plan`, and `run` carries the plan out. Other packages add
runners by naming a subclass of `Runner` in the entry-point group `torchext.runners`.
"""

from torchext.runners.inference import apply, status
from torchext.runners.model import Plan, Request, Runner
from torchext.runners.process import Outcome, run
from torchext.runners.registry import plan
from torchext.runners.system import System, detect

__all__ = ["Outcome", "Plan", "Request", "Runner", "System", "apply", "detect", "plan", "run", "status"]
