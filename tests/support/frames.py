"""Frames on real CPU tensors: a build stores a program's, and a node runs a changed copy of it.

A program is the text of a module whose `make()` gives a function and its inputs. Each run imports it afresh.
"""

import functools
import importlib.util
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.inductor_cpu import MI300X
from torchext import StrictMiss, stats
from torchext.hooks import backend as backends
from torchext.hooks import dynamo, triton_hook
from torchext.inductor import fleet
from torchext.job.misses import Miss
from torchext.lookup.kernel import KernelServer
from torchext.lookup.role import GraphLog
from torchext.patching import Patches

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
needs_frames = pytest.mark.skipif(RELEASE < (2, 11), reason="this torch has no stored graphs")
# It calls ATen, and does not probe the CPU, so it needs no C++ compiler.
LITE = {**torch._inductor.list_mode_options("lite"), "cpp.vec_isa_ok": True}


def refuse(code, *_, **__):
    raise StrictMiss(f"{code.co_name} would be traced")


@contextmanager
def serving(store, role, strict=False, traces=True):
    """The CPU passes for an MI300X. The result has `.backend`, and afterwards what was looked up.

    Without `traces`, a frame that misses raises `StrictMiss` before Dynamo sees it.
    """
    before, traced = stats(), []
    log = GraphLog(traced=traced.append)
    seen = SimpleNamespace(backend=backends.Backend(role, log=log), traced=traced)
    torch.compiler.reset()
    with Patches() as patches:
        patches.set(fleet, "is_rocm_node", lambda: True)
        patches.set(backends, "is_rocm_node", lambda: True)
        patches.set(fleet, "profiles_of_devices", lambda _: [MI300X])
        patches.set(fleet, "current_device", lambda: 0)
        triton_hook.serve(patches, KernelServer(store, strict))
        if not traces:
            patches.wrap(torch._dynamo.convert_frame, "_compile", lambda own: functools.wraps(own)(refuse))
        dynamo.patch(patches, role, log)
        patches.wrap(Miss, "count", lambda count: lambda miss: (missed.append(miss), count(miss)))
        seen.misses = missed = []
        yield seen
    seen.hits = stats().frame_hits - before.frame_hits
    seen.why = "; ".join(miss.detail for miss in missed if miss.kind == "frame")


@contextmanager
def imported(**texts):
    """Gives the last of these modules. Each lies in a new directory, and is gone afterwards."""
    with tempfile.TemporaryDirectory() as directory:
        for name, text in texts.items():
            (path := Path(directory, f"{name}.py")).write_text(text)
            spec = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        try:
            yield module
        finally:
            for name in texts:
                del sys.modules[name]


def outcome(function, inputs):
    """The results, with the gradients of a model's parameters and the inputs as they are afterwards."""
    torch.manual_seed(1)
    results = tree_leaves(function(*inputs))
    if losses := [each.float().sum() for each in results if torch.is_tensor(each) and each.requires_grad]:
        sum(losses).backward()
    weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
    found = [*results, *(each.grad for each in weights), *tree_leaves(inputs)]
    return [each for each in found if torch.is_tensor(each) or isinstance(each, int | float)]


def is_close(results, others):
    try:
        torch.testing.assert_close(results, others, atol=1e-5, rtol=1e-5)
    except (AssertionError, TypeError):
        return False
    return True
