"""The gate compares each frame that hits with a fresh trace, and earlier frames miss."""

import pytest
import torch
from torch._dynamo.guards import GuardBuilder

from support.frames import LITE, imported, needs_frames, serving
from torchext import needs
from torchext.frames import facts
from torchext.hooks import dynamo, other_backends
from torchext.hooks.backend import Backend
from torchext.job.misses import Miss, Reason
from torchext.keys import key
from torchext.lookup.role import GraphLog, Role
from torchext.patching import Patches
from torchext.store import Store

pytestmark = needs_frames
PROGRAM = """
import collections
STEPS = collections.OrderedDict(double=lambda x: x * 2, shift=lambda x: x + 1)
def in_the_graph(x):
    for step in STEPS.values(): x = step(x)
    return x
def in_the_bytecode(x): return x + 1, [name == "shift" for name in STEPS]
"""


def run(folder, role, name="in_the_graph", moved=False, sizes=(4,), strict=False):
    with imported(program=PROGRAM) as program, serving(Store.open([], folder), role, strict) as seen:
        if moved:
            program.STEPS.move_to_end("double")
        call = torch.compile(getattr(program, name), backend=seen.backend, options=LITE)
        for size in sizes:
            call(torch.ones(size))
    return seen


@pytest.mark.parametrize(
    ("name", "why"), [("in_the_graph", "calls another graph"), ("in_the_bytecode", "where a trace has")]
)
def test_a_check_that_is_broken_on_purpose_shows(tmp_path, monkeypatch, name, why):
    monkeypatch.setattr(facts, "_moved", lambda _: "")
    monkeypatch.setattr(GuardBuilder, "ORDERED_DICT_ORDER_MATCH", lambda *_: None, raising=False)
    run(tmp_path, Role.BUILD, name)
    with monkeypatch.context() as patch:  # so that only the frame is at fault
        patch.setattr(dynamo, "patch", lambda *_: None)
        run(tmp_path, Role.BUILD, name, moved=True)
    same, moved = (run(tmp_path, Role.VERIFY, name, moved) for moved in (False, True))
    assert (same.hits, same.misses, moved.hits) == (1, [], 1)
    assert [(each.kind, each.reason, why in each.detail) for each in moved.misses] == [
        ("graph", Reason.NOT_AS_FRESH, True)
    ]


@pytest.mark.slow
def test_a_frame_for_fixed_sizes_may_serve_where_a_trace_would_make_them_dynamic(tmp_path):
    for sizes in ((4, 6), (6,)):
        run(tmp_path, Role.BUILD, sizes=sizes)
    seen = run(tmp_path, Role.VERIFY, sizes=(4, 6))
    assert (seen.hits, seen.misses) == (2, [])


def test_an_earlier_frame_misses_and_its_graph_hits(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(key.EDITIONS, key.FRAME, 2)
        run(tmp_path, Role.BUILD)
    [miss] = run(tmp_path, Role.NODE, strict=True).misses
    assert (miss.kind, "build it again" in miss.detail) == ("frame", True)


@pytest.mark.parametrize(
    ("release", "why"), [(torch.__version__, "torch.gone does not exist"), ("2.140.0", "not on 2.140")]
)
def test_a_build_and_the_gate_say_why_there_can_be_no_frame(monkeypatch, release, why):
    monkeypatch.setattr(needs, "FRAMES", needs.Feature("", "torch: gone", releases=needs.FRAMES.releases))
    monkeypatch.setattr(torch, "__version__", release)
    traced, missed = [], []
    monkeypatch.setattr(Miss, "count", lambda miss: missed.append(miss))
    for role, log in ((Role.BUILD, GraphLog(traced=traced.append)), (Role.VERIFY, GraphLog())):
        with Patches() as patches:
            other_backends.patch(patches, Backend(role, log=log))
    assert [(each.partition(":")[0], why in each) for each in traced] == [("every frame", True)]
    assert [(each.kind, why in each.detail) for each in missed] == [("frame", True)]


DECOMPOSED = """
import torch
FACTORS = {2}
@torch.library.custom_op("gate::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor: return x * max(FACTORS)
scaled.register_fake(torch.empty_like)
def decomposed(x): return x * max(FACTORS)
def without_it(x): return x + 1
def with_it(x): return scaled(x)
"""


def test_a_decomposition_that_cannot_be_described_costs_only_the_frames_that_run_it(tmp_path, monkeypatch):
    from torch._inductor import decomposition

    decomposing = {**LITE, "selective_decompose": False}

    def call(role, function):
        with serving(Store.open([], tmp_path), role) as seen:
            seen.result = torch.compile(function, backend=seen.backend, options=decomposing)(
                torch.ones(1)
            ).item()
        return seen

    def register(operator):
        monkeypatch.setitem(decomposition.decompositions, operator, program.decomposed)
        decomposition.fast_random_decomps.cache_clear()

    with imported(program=DECOMPOSED) as program, monkeypatch.context() as monkeypatch:
        register(torch.ops.gate.scaled.default)
        assert [call(Role.BUILD, each).result for each in (program.without_it, program.with_it)] == [2, 2]
        program.FACTORS.add(3)
        unused, used = (call(Role.NODE, each) for each in (program.without_it, program.with_it))
        assert (unused.hits, used.hits, used.result) == (1, 0, 3)

        register(torch.ops.aten.erfinv.default)
        [why] = call(Role.BUILD, program.without_it).traced
        [miss] = (each for each in call(Role.VERIFY, program.without_it).misses if each.kind == "frame")
        for each in (why, miss.detail):
            assert each.endswith("a set (from FACTORS), in program's decomposition of aten.erfinv.default")
    decomposition.fast_random_decomps.cache_clear()
