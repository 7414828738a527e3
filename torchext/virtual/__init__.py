"""The virtual GPU: worker processes in which torch and Triton see a profile instead of hardware.

`launcher` runs in the caller and imports no torch. Everything that `startup` installs runs in workers only.
"""

from torchext.virtual.launcher import run_on_gpus
from torchext.virtual.worker import Worker

__all__ = ["Worker", "run_on_gpus"]
