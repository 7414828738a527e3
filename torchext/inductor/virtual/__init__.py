"""The virtual GPU: worker processes in which torch and Triton see a profile instead of hardware.

`launcher` runs in the caller and imports no torch. Everything that `gpu` installs runs in workers only.
"""

from torchext.inductor.virtual.job import Worker
from torchext.inductor.virtual.launcher import run_job

__all__ = ["Worker", "run_job"]
