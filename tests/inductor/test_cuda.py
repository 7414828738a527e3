"""On an NVIDIA GPU: the backend as it is there, and stored graphs and frames with a real GPU's results.

For the last two the GPU passes for an MI300X, and stock Triton compiles the kernels.
"""

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.nn import functional as F

import torchext
from support import frames
from support.inductor_cpu import Graphs, compile_graph
from torchext import settings
from torchext.bundle import Bundle
from torchext.lookup.role import Role
from torchext.store import Cache, Store

pytestmark = pytest.mark.skipif(
    not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU"
)
DEVICE = "cuda"


@triton.jit
def double(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < n), at < n)


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.norm = case, nn.LayerNorm(64)
        self.qkv, self.conv = nn.Linear(64, 192), nn.Conv1d(16, 16, 3, padding=1)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        y = F.gelu(self.conv(y)) * torch.tensor([0.5] * 64, device=x.device)
        if self.case == "lowered":
            y = hidden(y)
        if self.case == "user kernel":
            source, y = y, torch.empty_like(y)
            double[(triton.cdiv(y.numel(), 256),)](source, y, y.numel(), BLOCK=256)
        return (x + y).softmax(-1) * 64


@torch.compiler.allow_in_graph
def hidden(x):
    return x.sin() * 3


CASES = ["inference", "training", "autocast", "dynamic", "reduce-overhead", "lowered", "user kernel"]


def results(case, backend):
    """Outputs and gradients of three calls, from empty caches. Without a backend, eager's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, found = Block(case).to(DEVICE), []
    mode = case if case == "reduce-overhead" else None
    trains = case in ("training", "autocast", "dynamic", "lowered")
    with fresh_cache(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        call = torch.compile(model, backend=backend, mode=mode) if backend else model
        for rows in (2, 3, 5) if case == "dynamic" else (4, 4, 4):
            x = torch.randn(rows, 16, 64, device=DEVICE)
            with torch.set_grad_enabled(trains), torch.autocast(DEVICE, torch.bfloat16, case == "autocast"):
                found.append((output := call(x)).detach().clone())
            if trains:
                found += torch.autograd.grad((output * x).mean(), [*model.parameters()])
    return found


def assert_close(case, found, expected):
    bound = 5e-2 if case == "autocast" else 1e-4
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    print(f"{case}: worst relative error {max(errors):.1e}")
    assert max(errors) < bound


@pytest.mark.parametrize("case", CASES)
def test_the_backend_gives_inductors_results_and_builds_for_the_fleet(case, monkeypatch):
    monkeypatch.setenv(settings.ARCHS, "mi300x")
    found = results(case, "multiarch")
    assert_close(case, found, results(case, "inductor"))
    if case not in ("lowered", "user kernel"):  # a worker cannot import this file
        torchext.wait()
        cache = Cache(settings.cache_dir())
        assert {Bundle.from_bytes(cache.get("kernels", key)).targets for key in cache.keys("kernels")} == {
            ("gfx942",)
        }


@pytest.mark.parametrize("case", CASES)
def test_a_stored_graph_gives_eagers_results(case):
    def backend(graphs):
        return lambda gm, inputs, **more: compile_graph(gm, inputs, graphs, **more)

    results(case, backend(Graphs(Store.open())))
    before = torchext.stats()
    found = results(case, backend(Graphs(Store.open(), strict=True, role=Role.NODE)))
    after = torchext.stats()
    assert after.graph_hits - before.graph_hits == (2 if case in ("dynamic", "lowered") else 1)
    assert after.graph_misses == before.graph_misses
    assert_close(case, found, results(case, None))


@frames.needs_frames
@pytest.mark.parametrize("case", CASES[:5])
def test_a_stored_frame_gives_eagers_results(case):
    with frames.serving(Store.open(), Role.BUILD) as seen:
        results(case, seen.backend)
    with frames.serving(Store.open(), Role.NODE, strict=True, traces=False) as seen:
        found = results(case, seen.backend)
    assert_close(case, found, results(case, None))
