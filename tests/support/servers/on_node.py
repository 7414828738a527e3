"""What either server lacks on the stand-in node: RCCL, and kernels of its own for this GPU."""

import warnings

import torch
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d

libraries = {}


def nothing(*_, **__):
    return None


def skip_native_kernels(*prefixes):
    """Those that only write to their arguments."""
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space = name.partition("::")[0]
        if space.startswith(prefixes) and not torch._library.utils.lookup_op(name)._schema.returns:
            library = libraries.setdefault(space, torch.library.Library(space, "IMPL"))
            with warnings.catch_warnings(action="ignore"):
                library.m.impl(name, torch._C.DispatchKey.CUDA, nothing, False)


def fake_group(options, _):
    return FakeProcessGroup._create_internal(
        options.group_rank, options.group_size, FakeProcessGroup.Options()
    )


distributed_c10d.Backend._ensure_backend_registered("nccl")
distributed_c10d.Backend._plugins["NCCL"] = distributed_c10d.Backend._BackendPlugin(fake_group, True)
