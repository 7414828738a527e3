"""Runs a script on the stand-in node with eager operators that compute, and prints its allocator's peak.

Programs branch on masks and token numbers. The node's memory is the host's, so the CPU can work on it.
"""

import runpy
import sys
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from support.node.libraries import stand_in_for_libraries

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
_LEFT += ("_fused_adam", "_foreach", "_reshape_alias", "unfold", "_scaled_dot", "mm", "addmm", "bmm")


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
    """Results come from the node's own allocator. Where the CPU cannot, the node's kernel gives shapes."""
    aliases = {}

    def alias(tensor):
        made = on_host(tensor)
        aliases[id(made)] = made, tensor
        return made

    def on_device(value):
        if id(value) in aliases:
            return aliases[id(value)][1]
        on_host(
            made := torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
        ).copy_(value)
        return made

    try:
        hosted = tree_map_only(torch.Tensor, alias, (args, kwargs))
        return tree_map_only(torch.Tensor, on_device, operator(*hosted[0], **hosted[1]))
    except (RuntimeError, IndexError):
        return stock.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)


def compute_on_host(prefixes=""):
    library = torch.library.Library("aten", "IMPL")
    for name in {"aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")}:
        space, _, short = name.partition("::")
        if space == "aten" and short.startswith(prefixes) and not short.startswith(_LEFT):
            operator = torch._library.utils.lookup_op(name)
            if any(argument.name == "device" for argument in operator._schema.arguments):
                continue
            kernel = partial(compute, operator, torch.library.get_kernel(name, "CUDA"))
            library.m.impl(name, torch._C.DispatchKey.CUDA, kernel, False)
    return library


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    libraries = stand_in_for_libraries(), compute_on_host()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    print("peak", torch.cuda.max_memory_allocated())
