"""Plain `torch.compile` under the hook, and a first input whose size the build did not meet."""

import sys
import types

import pytest
import torch

from support.inductor_cpu import MI300X, Graphs, serve, shared_inductor_cache  # noqa: F401
from torchext import StrictMiss, enable, stats
from torchext.hooks import backend, stock
from torchext.lookup import graph
from torchext.lookup.log import GraphLog
from torchext.store import Store, write_pack
from torchext.store.provenance import COMMAND, MODEL, Contribution
from torchext.targets.installed import local_software


def square(x):
    return x @ x.T


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Under strict, from a pack of these graphs that says that it was built from a source of this kind."""
    for module in (backend, stock):
        monkeypatch.setattr(module, "is_rocm_node", lambda: True)
    monkeypatch.setattr(graph, "profiles_of_devices", lambda _: [MI300X])

    def start(graphs, kind, x, **arguments):
        entries = [(*name, graphs.store.get(*name)) for name in dict.fromkeys(graphs.log.entries)]
        made = [Contribution(kind, "job", profile=MI300X.identity)]
        write_pack(
            pack := tmp_path / "job.pack",
            entries,
            software=local_software(),
            profiles=[MI300X],
            contributions=made,
        )
        torch.compiler.reset()
        before = stats().graph_hits
        with enable([pack], strict=True):
            torch.testing.assert_close(torch.compile(square, **arguments)(x), square(x))
        return stats().graph_hits - before

    return start


@pytest.fixture
def graphs(tmp_path):
    graphs = Graphs(Store.open(cache_dir=tmp_path / "built"))
    serve(graphs, square, torch.ones(4, 8))
    return graphs


def test_its_graphs_hit_and_a_miss_is_an_error_only_from_a_commands_pack(graphs, start):
    assert [start(graphs, kind, torch.randn(4, 8)) for kind in (MODEL, COMMAND)] == [1, 1]
    assert start(graphs, MODEL, torch.randn(5, 8)) == 0
    with pytest.raises(StrictMiss, match=r"(?s)other shape.*build again from this job's command"):
        start(graphs, COMMAND, torch.randn(5, 8))
    with pytest.raises(StrictMiss, match=r"grad mode is off here, and was on"), torch.no_grad():
        start(graphs, COMMAND, torch.randn(4, 8))
    assert torch._TorchCompileInductorWrapper.__call__.__module__ == "torch"


def test_a_graph_that_cannot_be_stored_is_never_an_error(graphs, start):
    with torch.compiler.config.patch(force_disable_caches=True):
        assert start(graphs, COMMAND, torch.randn(4, 8)) == 0
    # One whose kernels are chosen by timing has a key, so the pack says that it has no entry.
    timings = iter(range(100))
    timed = Graphs(graphs.store, log=GraphLog(lambda: next(timings)))
    serve(timed, square, torch.ones(6, 8))
    assert start(timed, COMMAND, torch.randn(6, 8)) == 0
    assert any("chosen by timing" in miss.detail for miss in stats().details)


def test_a_miss_from_a_recording_leaves_the_backward_until_it_is_called(graphs, start, monkeypatch):
    from torch._inductor import compile_fx

    monkeypatch.setattr(
        compile_fx, "compile_fx_backward", lambda *_, **__: sys.exit("its kernels were not recorded")
    )
    assert start(graphs, MODEL, torch.randn(4, 8, requires_grad=True)) == 0


def test_a_key_does_not_depend_on_who_imported_torch_first(graphs, start, monkeypatch):
    early = types.ModuleType("early")
    early.torch = torch
    monkeypatch.setattr(sys, "modules", {"early": early, **sys.modules})
    assert start(graphs, COMMAND, torch.randn(4, 8)) == 1


def test_a_number_that_varies_is_not_in_the_key(graphs):
    def repeat(x, count):
        return square(x).expand(count, 4, 4)

    def misses(count):
        torch.compiler.reset()
        with torch._dynamo.config.patch(assume_static_by_default=False):
            result, missed = serve(graphs, repeat, torch.ones(4, 8), count)
        assert result.shape == (count, 4, 4)
        return bool(missed)

    assert [misses(count) for count in (5, 9, 1)] == [True, False, True]


def test_a_hint_lets_a_dynamic_graph_serve_the_first_input(graphs, start):
    graphs.log.any_size = True
    torch._dynamo.maybe_mark_dynamic(x := torch.ones(4, 8), 0)
    serve(graphs, square, x)
    assert [start(graphs, COMMAND, torch.randn(rows, 8)) for rows in (4, 33)] == [1, 1]
    for shape, arguments in (((1, 8), {}), ((33, 9), {}), ((33, 8), {"dynamic": False})):
        with pytest.raises(StrictMiss):
            start(graphs, COMMAND, torch.randn(shape), **arguments)
