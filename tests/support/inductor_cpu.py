"""For tests that run the backend on the CPU, with its C++ kernels compiled as cheaply as can be."""

from dataclasses import dataclass, field

import pytest
import torch
from torch._subclasses import FakeTensorMode

from torchext import stats
from torchext.hooks import backend as backends
from torchext.hooks import triton_hook
from torchext.inductor import fleet
from torchext.lookup.kernel import KernelServer
from torchext.lookup.role import GraphLog, Role
from torchext.patching import Patches
from torchext.store import Store
from torchext.targets import PROFILES, Profile

MI300X = PROFILES["mi300x"]


@dataclass
class Graphs:
    """The backend on a CPU that passes for a GPU of `profile`."""

    store: Store
    profile: Profile = MI300X
    strict: bool = False
    role: Role = Role.BUILD
    log: GraphLog = field(default_factory=GraphLog)


def compile_graph(gm, inputs, graphs, **compile_arguments):
    with Patches() as patches:
        patches.set(backends, "is_rocm_node", lambda: True)
        patches.set(fleet, "profiles_of_devices", lambda _: [graphs.profile])
        triton_hook.serve(patches, KernelServer(graphs.store, graphs.strict))
        return backends.Backend(graphs.role, log=graphs.log)(gm, inputs, **compile_arguments)


def build(graphs, make, *shape, dynamic=False, **compile_arguments):
    """Record a model's graph from fake tensors."""

    def backend(gm, inputs):
        compile_graph(gm, inputs, graphs, **compile_arguments)
        return gm.forward

    with FakeTensorMode(allow_non_fake_inputs=True):
        model, x = make(), torch.empty(shape or (4, 8))
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    torch.compiler.reset()
    torch.compile(model, backend=backend)(x)


def serve(graphs, model, *inputs, **compile_arguments):
    """The model's result, and the misses that it took as {reason: detail}."""
    before = stats()
    torch.compiler.reset()
    result = torch.compile(
        model, backend=lambda gm, inputs: compile_graph(gm, inputs, graphs, **compile_arguments)
    )(*inputs)
    after = stats()
    reasons = [
        reason for reason, count in after.graph_misses.items() if count > before.graph_misses.get(reason, 0)
    ]
    assert after.graph_hits - before.graph_hits == (0 if reasons else 1)
    missed = (miss for miss in after.details if miss.kind == "graph" and miss.reason in reasons)
    return result, {miss.reason: miss.detail for miss in missed}


@pytest.fixture(autouse=True)
def shared_inductor_cache(_empty_caches, tmp_path_factory, monkeypatch):
    """One Inductor cache for the session, so that each kernel is compiled once, and no probing of the CPU."""
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    with config.patch({"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False, "compile_threads": 1}):
        yield
