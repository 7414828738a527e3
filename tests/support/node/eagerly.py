"""Runs a script on the stand-in node with eager operators that compute, and prints its allocator's peak.

Programs branch on masks and token numbers. The node's memory is the host's, so the CPU's kernels can work on it.
"""

import runpy
import sys
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from support.node.programs import stand_in_for_libraries

_LEFT = (
    "empty",
    "resize",
    "set_",
    "is_set",
    "record_stream",
    "_local_scalar",
    "as_strided",
    "_fused_sdp",
    "view",
)
_LEFT += ("_fused_adam", "_foreach", "_reshape_alias", "unfold")


def on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@torch.compiler.disable
def compute(operator, stock, *args, **kwargs):
    """The node's own kernel allocates. The CPU's then fills in the values, if it can."""
    before = tree_map_only(torch.Tensor, lambda tensor: on_host(tensor).clone(), (args, kwargs))
    result = stock.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
    try:
        values = operator(*before[0], **before[1])
    except (RuntimeError, IndexError):
        return result
    for tensor, value in zip(*(each if isinstance(each, tuple) else [each] for each in (result, values))):
        if isinstance(tensor, torch.Tensor) and tensor.shape == value.shape:
            on_host(tensor).copy_(value)
    return result


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    libraries, library = stand_in_for_libraries(), torch.library.Library("aten", "IMPL")
    for name in {"aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")}:
        if name.startswith("aten::") and not name.removeprefix("aten::").startswith(_LEFT):
            operator = torch._library.utils.lookup_op(name)
            kernel = partial(compute, operator, torch.library.get_kernel(name, "CUDA"))
            library.m.impl(name, torch._C.DispatchKey.CUDA, kernel, False)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print("peak", torch.cuda.max_memory_allocated())
