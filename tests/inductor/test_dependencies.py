"""What a compile takes from outside its key. Each call must give eager's result."""

import functools
import json
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import lowering
from torch._inductor.codegen import cpp
from torch._subclasses import FakeTensorMode

from support.inductor_cpu import Graphs, compile_graph, serve, shared_inductor_cache  # noqa: F401
from torchext.graphs import key as keys
from torchext.graphs.entry import Entry
from torchext.job import journal
from torchext.lookup.earlier import TOO_OLD
from torchext.lookup.role import Role
from torchext.store import Store

X = torch.linspace(-2, 2, 16).reshape(4, 4)
KIND = "graphs/gfx942"


@pytest.fixture
def graphs():
    return Graphs(Store.open())


def missed(since=0):
    return [event[3:] for event in journal.own_events() if event[0] == "miss"][since:]


def calls(graphs, function, *arguments):
    """One process's calls, each with eager's result. Gives the details of its misses."""
    before = len(missed())
    torch.compiler.reset()
    FakeTensorMode.cache_clear()
    torch.ops.aten.linear.default._dispatch_cache.clear()
    torch._dynamo.symbolic_convert.TensorifyState.clear()
    compiled = torch.compile(function, backend=functools.partial(compile_graph, graphs=graphs))
    for each in arguments:
        make = each if callable(each) else lambda each=each: each
        torch.testing.assert_close(compiled(*make()), function(*make()))
    return [detail for _, detail in missed(before)]


def hits(graphs, function, *arguments):
    return not calls(graphs, function, *arguments)


def stages(graphs):
    return [
        json.loads(graphs.store.get(*each).partition(b"\n")[0])["key"]["stage"] for each in graphs.log.entries
    ]


def as_released(graphs):
    """Its entries lose what earlier releases did not write."""
    for kind, name in graphs.log.entries:
        entry = Entry.from_bytes(graphs.store.get(kind, name))
        graphs.store.cache.put(kind, name, replace(entry, depends=None, hints=None).to_bytes())
    graphs.role = Role.NODE


def clamped(x, limit):
    return x.logit(eps=limit / 4) * limit


def test_a_float_that_the_compiler_wrote_into_the_code_is_the_nodes_own(graphs):
    calls(graphs, clamped, (X, 0.25), (X, 0.5))
    assert stages(graphs) == ["graph", "forward"]
    assert hits(graphs, clamped, (X, 0.25), (X, 0.5))
    assert not hits(graphs, clamped, (X, 0.25), (X, 1.5), (X, 0.5))


def test_a_float_that_stays_an_input_is_stored_whole_for_any_value(graphs):
    calls(graphs, torch.mul, (X, 0.25), (X, 0.5))
    assert (stages(graphs), hits(graphs, torch.mul, (X, 0.25), (X, 1.5))) == (["graph"] * 2, True)


def test_an_input_that_leaves_a_shared_storage_is_read_from_its_own(graphs):
    def add(a, b, c):
        a.add_(1)
        return a + b + c

    def views(is_apart):
        memory = torch.arange(8.0)
        return memory[0:2], memory[1:3], torch.full((2,), 50.0) if is_apart else memory[4:6]

    calls(graphs, add, lambda: views(False))
    assert hits(graphs, add, lambda: views(False))
    calls(graphs, add, lambda: views(True))


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_a_view_that_is_returned_is_of_the_right_input(graphs, order):
    for is_shared in order:
        memory = torch.arange(32.0).reshape(8, 4)
        calls(graphs, lambda a, b: (a @ a, b.t()), (memory[:4], memory[4:] if is_shared else X))


def test_a_stored_guard_that_mark_dynamic_forbids_is_a_miss(graphs):
    def marked(size, **bounds):
        torch._dynamo.mark_dynamic(x := torch.ones(size, 4), 0, **bounds)
        return (x,)

    def for_small_batches(x):
        return x @ X if x.size(0) < 9 else x

    calls(graphs, for_small_batches, marked(6))
    assert hits(graphs, lambda x: x @ X, marked(6))
    assert hits(graphs, lambda x: x @ X, marked(6, min=2, max=8))
    [miss] = calls(graphs, lambda x: x @ X, marked(6, min=2, max=64))
    assert "the stored graph needs" in miss
    assert hits(graphs, lambda x: x @ X, marked(6, min=2, max=64))


@pytest.fixture
def library():
    with torch.library._scoped_library("depending", "FRAGMENT") as library:
        yield library


def test_the_fake_of_an_operator_without_tensors_is_checked(graphs, library):
    chosen = mock.Mock(dtype=torch.float32)  # which no key can describe
    library.define("ramp(int n) -> Tensor")
    library.impl("ramp", lambda n: torch.arange(n, dtype=chosen.dtype), "CompositeExplicitAutograd")
    torch.library.register_fake("depending::ramp", lambda n: torch.empty(n, dtype=chosen.dtype), lib=library)
    calls(graphs, function := lambda x: x + torch.ops.depending.ramp(4), (X,))
    assert hits(graphs, function, (X,))
    chosen.dtype = torch.int32
    assert "gives torch.int32 here" in calls(graphs, function, (X,))[0]


@pytest.mark.parametrize("aspect", ["effect", "fallback"])
def test_what_is_registered_for_an_operator_after_the_build_is_a_miss(graphs, library, aspect):
    library.define(f"{aspect}(Tensor x) -> Tensor")
    library.impl(aspect, torch.clone, "CPU")
    torch.library.register_fake(f"depending::{aspect}", lambda x: torch.empty_like(x), lib=library)
    operator = getattr(torch.ops.depending, aspect).default
    calls(graphs, function := lambda x: operator(x @ x), (X,))
    assert hits(graphs, function, (X,))
    if aspect == "effect":
        library._register_effectful_op(operator.name(), torch._library.effects.EffectType.ORDERED)
    else:
        lowering.make_fallback(operator)
    assert calls(graphs, function, (X,)) == [f"the {aspect} of {operator} is registered here, and was not"]
    assert hits(graphs, function, (X,))


ATTENTION = torch.nn.MultiheadAttention(4, 1).requires_grad_(False)
SDPA = F.scaled_dot_product_attention


def attend(x):
    return ATTENTION(x, x, x, need_weights=False)[0]


def scaled(factor):
    return lambda q, k, v, *_, **__: SDPA(q, k, v * factor)


class Scaled:
    def __call__(self, q, k, v, *_, **__):
        return SDPA(q, k, v * 7)


@contextmanager
def kernel_for_aten():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", lambda x, weight, bias=None: x @ weight.t() * 2, "AutogradCPU")
        yield


CHANGES = {
    "a function": lambda: mock.patch.object(F, "scaled_dot_product_attention", scaled(5)),
    "an object": lambda: mock.patch.object(F, "scaled_dot_product_attention", Scaled()),
    "a method": lambda: mock.patch.object(torch.Tensor, "contiguous", lambda x: x.clone() * 2, create=True),
    "a kernel of ATen's": kernel_for_aten,
}


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_in_the_build", [False, True])
def test_what_is_replaced_under_torchs_own_layer_counts(graphs, name, is_in_the_build):
    for is_changed in (is_in_the_build, not is_in_the_build):
        with ExitStack() as stack:
            stack.enter_context(CHANGES[name]()) if is_changed else None
            assert not hits(graphs, attend, (X,))
            assert hits(graphs, attend, (X,))


def test_a_miss_names_the_replacement_and_what_no_compile_called_costs_none(graphs):
    with mock.patch.object(F, "scaled_dot_product_attention", scaled(5)):
        calls(graphs, attend, (X,))
        with mock.patch.object(F, "conv3d", print), mock.patch.object(torch, "load", mock.Mock()):
            assert hits(graphs, attend, (X,))
    with mock.patch.object(F, "scaled_dot_product_attention", scaled(6)):
        assert calls(graphs, attend, (X,)) == ["torch.nn.functional.scaled_dot_product_attention has changed"]


def test_one_of_torchs_operations_in_place_of_another_counts(graphs):
    calls(graphs, function := lambda x: F.silu(x), (X,))
    with mock.patch.object(torch._C._nn, "silu", torch._C._nn.gelu):
        assert not hits(graphs, function, (X,))


def test_a_change_to_inductor_counts(graphs):
    calls(graphs, torch.sin, (X[0, :1],))
    with mock.patch.object(cpp.CppOverrides, "cos", staticmethod(lambda x: f"std::sin({x})")):
        [miss] = calls(graphs, torch.sin, (X[0, :1],))
    assert miss == "torch._inductor.codegen.cpp.CppOverrides.cos is replaced here, and was not"


def test_an_earlier_entry_hits_unless_it_could_be_wrong(graphs):
    def viewing(a, b):
        return a @ a, b.t()

    programs = [(attend, (X,)), (viewing, (X, X.clone())), (torch.mul, (X, 0.25), (X, 0.5))]
    for program in programs:
        calls(graphs, *program)
    as_released(graphs)
    assert [hits(graphs, *program) for program in programs] == [True, False, False]
    with mock.patch.object(F, "scaled_dot_product_attention", scaled(5)):
        assert calls(graphs, attend, (X,)) == [TOO_OLD.detail]


@pytest.mark.parametrize("is_lowered", [False, True])
def test_the_gate_finds_a_key_that_is_broken(graphs, monkeypatch, is_lowered):
    def power(times):
        function = lambda x: torch.addmm(x, x, x, alpha=times)  # noqa: E731
        return torch.compiler.allow_in_graph(function) if is_lowered else function

    def gate(times):
        torch.compiler.reset()
        function, before = power(times), len(missed())
        backend = functools.partial(compile_graph, graphs=replace(graphs, role=Role.VERIFY))
        torch.compile(lambda x: function(x), backend=backend)(X)
        return missed(before)

    class Blind(keys.Structure):
        def _value(self, value):
            return "a number" if type(value) is int else super()._value(value)

    monkeypatch.setattr(keys, "Structure", Blind)
    function = power(2)
    calls(graphs, lambda x: function(x), (X,))
    assert gate(2) == []
    [(reason, detail)] = gate(3)
    assert (reason, "alpha=2" in detail, "alpha=3" in detail) == ("not as a fresh compile", True, True)
