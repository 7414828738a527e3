"""Stored frames give eager's results on real CPU tensors, and what cannot be checked is not stored."""

import functools
import re
from contextlib import nullcontext, suppress

import pytest
import torch

from support import tools
from support.frames import LITE, RELEASE, imported, needs_frames, serving
from torchext import StrictMiss, needs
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
    # Before 2.13, a graph that takes a float is stored only in its lowered form.
    "dynamic shapes": f"""
def run(compile):
    call = compile(lambda x, n, rate: x[1:] * n + rate * x.shape[0])
    return [call(torch.randn(n), n + 2, {"n" if RELEASE >= (2, 13) else 4} / 8) for n in (4, 6, 9)]
""",
    "function modes": """
class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.mm else result
def run(compile):
    x = torch.ones(2, 2)
    with torch.device("cpu"): y = compile(lambda x: x + torch.ones(2))(x)
    # Before 2.16, torch applies a mode again to the graph's own operations.
    with Doubling(): return y, compile(lambda x: torch.mm(x, x))(x) if torch.__version__ >= "2.16" else None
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


def test_a_class_that_only_an_abandoned_trace_met_costs_no_frame(store):
    text = """
def make():
    class Local(nn.Module):
        def forward(self, x): return x * 2
    return Local()
local = make()
def inner(x): x = local(x); torch._dynamo.graph_break(); return x
def run(compile, factor):
    if factor == 3: type(local).forward = lambda self, x: x * 3
    return compile(lambda x: inner(x.sin()))(torch.ones(4))
"""
    assert build(store, text, 2) == []
    for factor, missed in ((2, []), (3, ["inner"])):
        with serving(store, Role.NODE) as seen:
            torch.testing.assert_close(run(text, seen.backend, factor), torch.ones(4).sin() * factor)
        assert [miss.name.split()[0] for miss in seen.misses if miss.kind == "frame"] == missed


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
        ("", "x * random.uniform(0, 1)", "gen rand values"),
        ("model = Block()", "x * 0 + id(model)", "address|which program.Block"),
        ("hidden = torch.compiler.allow_in_graph(lambda x: x * 2)", "hidden(x)", "not stored whole"),
        ("ask = torch.compiler.assume_constant_result(lambda: 2)", "x * ask()", "no name leads to"),
        ("", "x * dist.get_world_size(dist.group.WORLD)", "ProcessGroup|process group"),
        ("", "x * dist.group.WORLD.size()", "ProcessGroup|group"),
        (
            "@torch.compiler.assume_constant_result\ndef ask(): return 2",
            "(x + 1, ask(), torch._dynamo.graph_break(), x + 2)",
            r"made for this process \(ask\)",
        ),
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


@pytest.mark.parametrize("call", ["add_new_guard", "set_new_option"])
def test_a_call_on_a_guard_manager_that_is_not_known_costs_the_frame(store, monkeypatch, call):
    builder, own = torch._dynamo.guards.GuardBuilder, torch._dynamo.guards.GuardBuilder.TENSOR_MATCH

    def match(self, guard, value=None):
        getattr(self.guard_manager.root, call)(True)
        own(self, guard, value)

    monkeypatch.setattr(torch._C._dynamo.guards.RootGuardManager, call, lambda *_: None, raising=False)
    monkeypatch.setattr(builder, "TENSOR_MATCH", functools.wraps(own)(match))
    [why] = build(store, SIZES, [4])
    assert re.search("guards it with (new|set_new_option), which cannot be stored", why)


def test_a_hook_point_that_is_gone_costs_the_frame_and_not_the_job(store, monkeypatch):
    monkeypatch.delattr(torch._dynamo.variables.functions, "invoke_and_store_as_constant")
    [why] = build(store, SIZES, [4])
    assert "invoke_and_store_as_constant does not exist" in why


AROUND = "def run(compile, context):\n    with context: return compile(torch.sin)(torch.ones(4))"


@pytest.mark.parametrize("state", ["dispatch keys", "hooks on saved tensors"])
def test_a_frame_misses_in_a_thread_that_is_in_another_state(store, state):
    hooks = [torch.fx.symbolic_trace(lambda x: x * 2)] * 2
    context = {
        "dispatch keys": torch._C._AutoDispatchBelowAutograd,
        "hooks on saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(*hooks),
    }[state]
    assert build(store, AROUND, nullcontext()) == []
    hits = []
    for each in (nullcontext, context):
        with serving(store, Role.NODE, traces=False) as seen, suppress(StrictMiss):
            run(AROUND, seen.backend, each())
        hits.append(seen.hits)
    assert hits == [1, 0]


def test_the_matrix_has_a_row_for_each_release_that_is_allowed():
    rows = re.findall(r"(?m)^ +\[([\d.]+)\]=", (tools.TESTS.parent / "scripts/matrix").read_text())
    assert {*needs.FRAMES.releases} == {*rows} - {"2.9", "2.10"}


def test_another_release_of_torch_is_refused(monkeypatch):
    needs.FRAMES.check()
    monkeypatch.setattr(torch, "__version__", "2.140.0")
    with pytest.raises(MissingHookPoint, match=r"not on 2\.140"):
        needs.FRAMES.check()


def test_the_external_kernels_that_a_start_takes_from_torch_are_torchs():
    from torch._inductor.select_algorithm import extern_kernels

    assert all(getattr(extern_kernels, name) is getattr(torch, name) for name in imports.IN_TORCH)
