"""Fat kernels, slices and code objects: the shim's reader, and the embedded writer."""

from torchext.bundle._shim import MAX_BYTES
from torchext.bundle.bundle import Bundle
from torchext.bundle.checks import check_code_object
from torchext.bundle.code_object import CodeObject, KernelInfo, Parameter
from torchext.bundle.slices import Launch, Signature, Slice

__all__ = [
    "MAX_BYTES",
    "Bundle",
    "CodeObject",
    "KernelInfo",
    "Launch",
    "Parameter",
    "Signature",
    "Slice",
    "check_code_object",
]
