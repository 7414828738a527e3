"""The virtual GPU: processes in which torch and Triton see a profile instead of hardware.

`launcher` runs in the caller and imports no torch. All that `process` installs runs in a command's processes.
"""

from torchext.virtual.worker import Worker

__all__ = ["Worker"]
