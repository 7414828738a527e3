"""Stored frames give eager's results on real CPU tensors, and what cannot be checked is not stored."""

import functools
import re

import pytest
import torch

from support.frames import LITE, imported, needs_frames, serving
from torchext import needs
from torchext.inductor import imports
from torchext.lookup.role import Role
from torchext.patching import MissingHookPoint
from torchext.store import Store

pytestmark = needs_frames
PRELUDE = """
import collections, random, torch, torch.distributed as dist
from torch import nn

class Block(nn.Module):
    def __init__(self, width=4, number=1):
        super().__init__()
        self.linear, self.number = nn.Linear(width, width), number
    def forward(self, x): return self.linear(x).sin() * self.number

class Chain(nn.Sequential):
    def forward(self, x):
        for block in self: x = block(x)
        return x

def trained(call, model, width=4):
    for _ in range(2):
        (loss := call(torch.randn(3, width)).sum()).backward(retain_graph=True)
        loss.backward()
    return [loss, *(each.grad for each in model.parameters())]
"""
PROGRAMS = {
    "graph breaks": """
LOG, Pair = [], collections.namedtuple("Pair", "left right")
def run(compile):
    model, scale = Block(), 3
    def call(x):
        LOG.append(x := model(x))
        with torch.no_grad():
            torch._dynamo.graph_break()
            y = x * scale
        later = lambda z: z + y
        if y.sum() > -100: x = x + 1
        return later(Pair(x, y).left)
    return trained(compile(call), model), LOG
""",
    "dynamic shapes": """
def run(compile):
    call = compile(lambda x, n, rate: x[1:] * n + rate * x.shape[0])
    return [call(torch.randn(n), n + 2, n / 8) for n in (4, 6, 9)]
""",
    "blocks": """
def run(compile):
    blocks = [Block(number=number) for number in (1, 2, 2)]
    return trained(Chain(*map(compile, blocks)), Chain(*blocks))
""",
    "DDP": """
def run(compile):
    model = nn.parallel.DistributedDataParallel(Chain(Block(512), Block(512)), bucket_cap_mb=1)
    call = compile(model)
    for _ in range(2): call(torch.randn(3, 512)).sum().backward()
    return [each.grad for each in model.parameters()]
""",
    "FSDP": """
def run(compile):
    from torch.distributed.fsdp import fully_shard
    model = Chain(Block(), Block())
    for block in model:
        block.forward = compile(block.forward)
        fully_shard(block)
    fully_shard(model)(torch.randn(3, 4)).sum().backward()
    return [each.grad.to_local() for each in model.parameters()]
""",
    "generate": """
def run(compile):
    from support.families import make
    import transformers
    model = transformers.AutoModelForCausalLM.from_config(make("llama")[0].config).eval()
    model.forward = compile(model.forward)
    settings = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return [
        model.generate(torch.tensor([[1, 2, 3]]), cache_implementation=cache, **settings).logits
        for cache in ("static", "dynamic")
    ]
""",
}


@pytest.fixture
def store(tmp_path):
    return Store.open([], tmp_path / "store")


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def run(text, backend=None, *args):
    compile_ = functools.partial(torch.compile, backend=backend, options=LITE) if backend else lambda x: x
    with imported(program=PRELUDE + text) as program:
        torch.manual_seed(0)
        return program.run(compile_, *args)


def build(store, text, *args):
    with serving(store, Role.BUILD) as built:
        run(text, built.backend, *args)
    return built.traced


@pytest.mark.parametrize(
    "name",
    [name if name == "graph breaks" else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS],
)
def test_it_is_not_traced_and_gives_eagers_results(store, group, name):
    traced = build(store, PROGRAMS[name])
    with serving(store, Role.NODE, strict=True) as seen:
        results = run(PROGRAMS[name], seen.backend)
    torch.testing.assert_close(results, run(PROGRAMS[name]))
    assert (traced, seen.why, seen.hits > 0) == ([], "", True)


SIZES = (
    "def run(compile, sizes): call = compile(lambda x: x * 2); return [call(torch.ones(n)) for n in sizes]"
)


def test_a_hit_teaches_dynamo_which_sizes_vary(store):
    build(store, SIZES, [4, 6])
    dynamic = max(store.keys("frames/gfx942"))
    next(store.cache.path.rglob(f"{dynamic}*")).unlink()
    with serving(store, Role.NODE, strict=True) as seen:  # so the trace must give the stored dynamic graph
        torch.testing.assert_close(run(SIZES, seen.backend, [4, 9]), run(SIZES, None, [4, 9]))
    assert (seen.hits, [miss.kind for miss in seen.misses]) == (1, ["frame"])


def test_a_damaged_frame_is_traced(store):
    build(store, SIZES, [4])
    [key] = store.keys("frames/gfx942")
    store.cache.put("frames/gfx942", key, store.get("frames/gfx942", key)[:-100])
    with serving(store, Role.NODE, strict=True) as seen:
        torch.testing.assert_close(run(SIZES, seen.backend, [4]), run(SIZES, None, [4]))
    assert [miss.reason for miss in seen.misses] == ["damaged"]


def test_dynamos_limit_on_recompiles_holds(store):
    build(store, SIZES, [1, 4])
    with serving(store, Role.NODE) as seen, torch._dynamo.config.patch(recompile_limit=1):
        run(SIZES, seen.backend, [1, 4])
    assert (seen.hits, seen.misses) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "expression", "why"),
    [
        ("", "x * random.random()", "gen rand values"),
        ("model = Block()", "x * 0 + id(model)", "address|which program.Block"),
        ("hidden = torch.compiler.allow_in_graph(lambda x: x * 2)", "hidden(x)", "not stored whole"),
        ("ask = torch.compiler.assume_constant_result(lambda: 2)", "x * ask()", "no name leads to"),
        ("", "x * dist.get_world_size(dist.group.WORLD)", "ProcessGroup|process group"),
        ("", "dist.all_reduce(x)", "process group"),
        (
            "w = nn.Parameter(torch.ones(4)); w.grad = w.data + 1; sgd = torch.optim.SGD([w])",
            "sgd.step()",
            "which torch.optim.sgd.SGD",
        ),
    ],
)
def test_what_cannot_be_checked_is_not_stored(store, group, setup, expression, why):
    text = f"{setup}\ndef run(compile): return compile(lambda x: {expression})(torch.ones(4))"
    traced = build(store, text)
    assert re.search(why, " ".join(traced))
    with serving(store, Role.NODE) as seen:
        run(text, seen.backend)
    assert "cannot be stored" in {miss.reason for miss in seen.misses if miss.kind == "frame"}


def test_another_release_of_torch_is_refused(monkeypatch):
    needs.FRAMES.check()
    monkeypatch.setattr(torch, "__version__", "2.140.0")
    with pytest.raises(MissingHookPoint, match=r"not on 2\.140"):
        needs.FRAMES.check()


def test_the_external_kernels_that_a_start_takes_from_torch_are_torchs():
    from torch._inductor.select_algorithm import extern_kernels

    assert all(getattr(extern_kernels, name) is getattr(torch, name) for name in imports.IN_TORCH)
