"""Plain `torch.compile` under the hook, and a first input whose size the build did not meet."""

import sys
import types

import pytest
import torch

from support.inductor_cpu import MI300X, Graphs, serve, shared_inductor_cache  # noqa: F401
from torchext import StrictMiss, enable, stats
from torchext.graphs import inspection
from torchext.hooks import backend, default_backend
from torchext.inductor import fleet
from torchext.lookup.role import GraphLog
from torchext.store import Store, write_pack
from torchext.store.provenance import COMMAND, MODEL, Contribution
from torchext.targets.installed import local_software


def square(x):
    return x @ x.T


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Under strict, from a pack of these graphs that says that it was built from a source of this kind."""
    for module in (backend, default_backend):
        monkeypatch.setattr(module, "is_rocm_node", lambda: True)
    monkeypatch.setattr(fleet, "profiles_of_devices", lambda _: [MI300X])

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


@pytest.mark.parametrize("kind", [MODEL, COMMAND])
def test_its_graphs_hit_and_a_miss_is_an_error_whatever_the_pack_was_built_from(graphs, start, kind):
    assert start(graphs, kind, torch.randn(4, 8)) == 1
    with pytest.raises(StrictMiss, match=r"(?s)other shape.*build again from this job's command"):
        start(graphs, kind, torch.randn(5, 8))
    with pytest.raises(StrictMiss, match=r"grad mode is off here, and was on"), torch.no_grad():
        start(graphs, kind, torch.randn(4, 8))
    assert torch._TorchCompileInductorWrapper.__call__.__module__ == "torch"


def test_a_graph_that_cannot_be_stored_is_an_error_whose_cure_works(graphs, start):
    with torch.compiler.config.patch(force_disable_caches=True):
        with pytest.raises(StrictMiss, match=r"(?s)force_disable_caches.*backend=torch._inductor.compile,"):
            start(graphs, COMMAND, torch.randn(4, 8))
        assert start(graphs, COMMAND, torch.randn(4, 8), backend=torch._inductor.compile) == 0
    # One whose kernels are chosen by timing has a key, so the pack says that it has no entry.
    timings = iter(range(100))
    timed = Graphs(graphs.store, log=GraphLog(lambda: next(timings)))
    serve(timed, square, torch.ones(6, 8))
    with pytest.raises(StrictMiss, match=r"(?s)chosen by timing.*hint: run once.*--tune"):
        start(timed, COMMAND, torch.randn(6, 8))


def test_an_address_that_spells_c10d_makes_no_collective():
    class Function:
        __name__ = "cat"

        def __call__(self):
            pass

        def __repr__(self):
            return "<built-in method cat of type object at 0x7fc10d5fb01a>"

    def has_collectives(target):
        (graph := torch.fx.Graph()).output(graph.call_function(target))
        return inspection.has_collectives(torch.fx.GraphModule({}, graph))

    assert not has_collectives(Function())
    assert has_collectives(torch.ops._c10d_functional.wait_tensor)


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
