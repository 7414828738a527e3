"""What a ROCm node does with backend="multiarch" and with the hook under stock Inductor."""

import os
import re
from pathlib import Path

import pytest

import torchext
from support import inductor_node
from support.inductor_node import on_node, stream_of
from torchext import settings
from torchext.store import Cache, write_pack
from torchext.targets import parse_archs
from torchext.targets.installed import local_software

ONLY_THIS_GPU = {settings.ARCHS: "mi300x"}


def train(device, backend="multiarch", dtype="float32", constant=True, **compile_arguments):
    """One step of a small model. Returns what was looked up, launched and timed."""
    import torch

    from torchext.gpu.state import VirtualGpu

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(64, 2048, bias=False)

        def forward(self, x):
            return self.linear(x).tanh() * (torch.tensor(range(2048), device=x.device) if constant else 2)

    torch.compiler.reset()
    inductor_node.launches.clear()
    timings, dtype = VirtualGpu.current.timings, getattr(torch, dtype)
    model = Model().to(f"cuda:{device}", dtype)
    x = torch.empty(512, 64, device=f"cuda:{device}", dtype=dtype)
    output = torch.compile(model, backend=backend, **compile_arguments)(x)
    output.backward(torch.empty_like(output))
    return {
        "stats": torchext.stats(),
        "launches": list(inductor_node.launches),
        "timings": VirtualGpu.current.timings - timings,
        "devices": (output.device.index, model.linear.weight.grad.device.index, torch.cuda.current_device()),
    }


def strict_miss(function, *arguments, **keywords):
    with pytest.raises(torchext.StrictMiss) as raised:
        function(*arguments, **keywords)
    return str(raised.value)


def start_strictly():
    served = train(7)
    return (
        served,
        strict_miss(train, 7, dtype="float16"),
        strict_miss(train, 7, options={"unroll_reductions_threshold": 3}),
    )


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A first run on device 0 of one node, and a pack of all that it left in its cache."""
    directory = tmp_path_factory.mktemp("recorded")
    first = on_node(train, 0, env={settings.CACHE_DIR: str(directory / "cache"), **ONLY_THIS_GPU})
    cache, pack = Cache(directory / "cache"), directory / "recorded.pack"
    entries = [(kind, key, cache.get(kind, key)) for kind in cache.kinds() for key in cache.keys(kind)]
    write_pack(pack, entries, software=local_software(), profiles=parse_archs("mi300x"), extend=False)
    return first, pack


@pytest.fixture(scope="module")
def strict_start(recorded, tmp_path_factory):
    cache = tmp_path_factory.mktemp("strict")
    env = {settings.PACKS: str(recorded[1]), settings.STRICT: "1", settings.CACHE_DIR: str(cache)}
    return *on_node(start_strictly, env=env), cache


def test_first_run_compiles_and_tunes(recorded):
    first, _ = recorded
    assert first["stats"].graph_misses == {"never seen": 1}
    assert first["stats"].builds > 0
    assert first["timings"] > 0


def test_recorded_graph_and_kernels_serve_another_node(strict_start):
    served, *_, cache = strict_start
    assert (served["stats"].graph_hits, served["stats"].builds, served["stats"].details) == (1, 0, ())
    assert Cache(cache).kinds() == []


def test_graph_built_on_device_0_launches_on_device_7(recorded, strict_start):
    served = strict_start[0]
    assert {launch.kernel for launch in served["launches"]} == {
        each.kernel for each in recorded[0]["launches"]
    }
    for launch in served["launches"]:
        assert launch[1:] == ("gfx942", 7, 7, stream_of(7), {7})
    assert served["devices"] == (7, 7, 0)


def test_winners_travel_so_that_nothing_is_timed_again(strict_start):
    served = strict_start[0]
    assert served["timings"] == 0
    assert served["stats"].hits == len(served["launches"])


def test_strict_miss_of_a_graph_reaches_the_caller_with_its_reason(strict_start):
    _, dtype, option, _ = strict_start
    assert re.search(
        r"graph of forward \(test_node.py:\d+\) .* mi300x\n  other dtype: .*float16.*float32", dtype
    )
    assert "other option: unroll_reductions_threshold is 3 here, and was 8" in option


def test_other_profile_of_the_target_misses_the_graph_and_tunes_for_itself(recorded):
    run = on_node(train, 0, archs="mi300a", env={settings.PACKS: str(recorded[1]), settings.ARCHS: "mi300a"})
    [miss] = [miss for miss in run["stats"].details if miss.kind == "graph"]
    assert miss.reason == "other GPU"
    assert "mi300x" in miss.detail
    assert run["stats"].hits > 0
    assert run["timings"] > 0


def own_backend(gm, inputs):
    """Its graphs are not served."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, inputs)


def record_over_warm_inductor():
    from torch._dynamo.utils import counters

    # A virtual GPU's constants do not enter Inductor's cache.
    cold = train(0, own_backend, constant=False)
    assert list(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"))
    with torchext.enable():
        warm = train(0, own_backend, constant=False)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    return cold, warm


def test_warm_inductor_cache_hides_no_candidate_from_a_recording():
    cold, warm = on_node(record_over_warm_inductor)
    assert cold["stats"].builds == 0
    assert warm["stats"].builds == cold["timings"] > len({launch.kernel for launch in cold["launches"]})


def compile_in_pool():
    import torch
    from torch._inductor.async_compile import AsyncCompile

    from torchext.job import journal

    torch._inductor.config.compile_threads = 2
    if not hasattr(torch._inductor.runtime.triton_helpers, "skip_gpu_driver_setup"):
        torch._inductor.config.worker_start_method = "fork"  # these workers need a GPU, and a fork keeps ours
    AsyncCompile.warm_pool()
    earlier = AsyncCompile.process_pool()
    with torchext.enable():
        AsyncCompile.wait_pool_ready()
        run = train(0, own_backend)
        served_here = [event for event in journal._process.events if event[1] == "kernel"]
        return run, served_here, AsyncCompile.process_pool() is earlier


@pytest.mark.slow
def test_running_pool_is_restarted_and_served(recorded):
    run, served_in_parent, same_pool = on_node(compile_in_pool, env={settings.PACKS: str(recorded[1])})
    assert not same_pool
    assert not served_in_parent
    assert run["stats"].hits > 0
    assert run["stats"].details == ()


def miss_under_stock_inductor():
    import torch

    torch._inductor.config.compile_threads = 2
    torch._dynamo.config.suppress_errors = True
    x = torch.empty(256, 256, device="cuda", dtype=torch.float16)
    templates = {"max_autotune_gemm": True, "autotune_in_subproc": True}
    with torchext.enable(strict=True):
        return strict_miss(train, 0, torch._inductor.compile), strict_miss(
            torch.compile(lambda x: x @ x, backend=torch._inductor.compile, options=templates), x
        )


def test_strict_miss_passes_through_fallbacks_pool_and_template_autotuner():
    kernel, template = on_node(miss_under_stock_inductor)
    assert re.match(r"triton_poi_\w+ is not prebuilt", kernel)
    assert re.match(r"triton_(mm|tem)\w* is not prebuilt", template)
