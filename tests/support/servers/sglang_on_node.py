"""What SGLang lacks on the stand-in node. It keeps its books in tensors, so eager operators compute."""

import ctypes
import warnings

import torch
import tvm_ffi
from sglang.kernels.jit.utils.compile import loader
from sglang.srt.layers import logsumexp
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.sampler import Sampler
from torch.utils._pytree import tree_map_only

from support.node.eagerly import compute_on_host
from support.servers.on_node import libraries, skip_native_kernels

with warnings.catch_warnings(action="ignore"):
    libraries["aten"] = compute_on_host()
skip_native_kernels("sgl_kernel")


def as_on_rocm(value):
    """The CUDA wheel exports its tensors as CUDA's, which SGLang's modules refuse."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value)
    ctypes.c_int32.from_address(open_capsule(capsule, b"dltensor") + 8).value = 10  # its device's type
    return tvm_ffi.from_dlpack(capsule)


class Module:
    def __init__(self, library, load=loader._load):
        self.loaded = load(library)

    def __getattr__(self, name):
        return lambda *args: getattr(self.loaded, name)(*map(as_on_rocm, args))


open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
loader._load = Module


def zeroed(function):
    """No kernel has written these, and the server reads them as numbers and as tokens."""
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, torch.Tensor.zero_, function(*args, **kwargs))


LogitsProcessor._get_logits = zeroed(LogitsProcessor._get_logits)
logsumexp.row_logsumexp = zeroed(logsumexp.row_logsumexp)
logsumexp.row_logsumexp_topk = zeroed(logsumexp.row_logsumexp_topk)
Sampler.forward = zeroed(Sampler.forward)
