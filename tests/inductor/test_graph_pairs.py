"""What is served for a model, after one that differs in one place, is what empty caches give."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support import pairs
from support.inductor_cpu import Graphs, compile_graph, shared_inductor_cache  # noqa: F401
from support.kernels import load
from support.tools import EXTENDED
from torchext import stats
from torchext.lookup.role import Role
from torchext.store import Store

# Calls of ATen in place of C++ kernels, which take a second each.
QUICK = {"fallback_by_default": True} if hasattr(torch._inductor.config, "fallback_by_default") else {}


@pytest.fixture
def check(tmp_path):
    """Says whether the two models give different results."""
    places = (tmp_path / str(number) for number in itertools.count())

    def run(text, graphs, trains, dynamic):
        torch.compiler.reset()
        FakeTensorMode.cache_clear()
        x = (torch.arange(16.0).reshape(4, 4) / 17).requires_grad_(trains)
        module = load(next(places), text)
        with module.undo, torch.set_grad_enabled(trains):
            model = torch.compile(
                module.model,
                backend=lambda gm, inputs: compile_graph(gm, inputs, graphs, options=QUICK),
                dynamic=dynamic,
            )
            try:
                result = model(x)
                return repr((result.tolist(), trains and torch.autograd.grad(result.sum(), x)[0].tolist()))
            except Exception as error:  # torch does not take each site in each nest
                return type(error)

    def empty():
        return Graphs(Store.open(cache_dir=next(places)), role=Role.NODE)

    def check(texts, *how):
        (first, second), graphs = texts, empty()
        before, hits = run(first, graphs, *how), stats().graph_hits
        served = run(second, graphs, *how)
        if stats().graph_hits > hits:  # or else it has just been compiled from nothing
            assert served == run(second, empty(), *how), second
        elif not graphs.log.refusals:
            assert served == run(second, replace(graphs, strict=isinstance(served, str)), *how), second
        return served != before

    return check


@pytest.mark.parametrize(
    "seeds", [range(len(pairs.SITES)), *([range(100, 1100)] if EXTENDED else [])], ids=len
)
def test_random_pairs(check, seeds):
    differing = sum(check(*pairs.models(seed)) for seed in seeds)
    print(f"{differing} of {len(seeds)} pairs give different results")
    assert differing > len(seeds) / 2
