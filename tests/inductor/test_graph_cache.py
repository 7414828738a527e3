"""Graphs built on fake CPU tensors and served to real ones, which two virtual GPUs cannot show."""

import logging
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import pad_mm
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from support.inductor_cpu import MI300X, Graphs, build, compile_graph, serve, shared_inductor_cache  # noqa: F401
from torchext import StrictMiss, UnsupportedError
from torchext.graphs import entry, key
from torchext.graphs.key import Place
from torchext.lookup.role import Role
from torchext.store import Store
from torchext.targets import PROFILES, Software


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.second = nn.Linear(8, width, bias=False), nn.Linear(width, 8, bias=False)

    def forward(self, x):
        return self.second(self.first(x))


class Gated(Net):
    def forward(self, x):
        return self.second(self.first(x).tanh() * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8, 9])[:8])


@pytest.fixture
def graphs():
    return Graphs(Store.open(), MI300X)


@pytest.fixture
def net_graphs(graphs):
    with torch.no_grad():
        build(graphs, Net)
        yield graphs


def dynamic_batch(size):
    x = torch.randn(size, 8)
    torch._dynamo.mark_dynamic(x, 0)
    return x


def test_graph_from_fake_tensors_gives_eager_results_and_gradients_at_another_size(graphs):
    build(graphs, Gated, dynamic=True)
    model, x = Gated(), dynamic_batch(6)
    result, misses = serve(graphs, model, x)
    assert not misses
    torch.testing.assert_close(result, model(x))
    gradients = torch.autograd.grad(result.square().sum(), model.parameters())
    torch.testing.assert_close(gradients, torch.autograd.grad(model(x).square().sum(), model.parameters()))


def test_retained_graph_runs_backward_twice_whether_compiled_or_served(graphs):
    def gated(x, weight):
        return (x @ weight).tanh() @ weight

    x, weight = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(gated(x, weight).sum(), weight)
    for expected_misses in (["never seen"], []):
        result, misses = serve(graphs, gated, x, weight)
        assert list(misses) == expected_misses
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(result.sum(), weight, retain_graph=True), expected)
    stored, _ = entry.Entry.from_bytes(graphs.store.get(*graphs.log.entries[0])).load(Place([], None))
    assert stored.runtime_metadata.bw_donated_idxs


def guard_on_size(graph):
    """A pass that reads a size, as Inductor does to choose 32-bit indices: Dynamo knows nothing of it."""
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(node.meta["val"], torch.SymInt):
            bool(node.meta["val"] < 100)


class GuardOnSize(CustomGraphPass):
    __call__ = staticmethod(guard_on_size)

    def uuid(self):
        return "guard on size"


@torch.no_grad()
def test_shape_outside_the_guards_misses_and_gets_an_entry_of_its_own(graphs):
    options, model = {"post_grad_custom_post_pass": GuardOnSize()}, Net()
    build(graphs, Net, dynamic=True, options=options)
    assert serve(graphs, model, dynamic_batch(99), options=options)[1] == {}
    x = dynamic_batch(100)
    result, misses = serve(graphs, model, x, options=options)
    assert "L['x'].size()[0] <= 99" in misses["outside its guards"]
    torch.testing.assert_close(result, model(x))
    for size in (5, 500):
        assert serve(graphs, model, dynamic_batch(size), options=options)[1] == {}


def test_a_guard_over_a_size_that_dynamo_found_equal_to_another_is_kept(graphs):
    def scale(logits, s):
        logits[:] = torch.where(logits < 0, logits * s, logits / s)

    options = {"post_grad_custom_post_pass": GuardOnSize()}
    misses = [
        list(serve(graphs, scale, dynamic_batch(size), dynamic_batch(size), options=options)[1])
        for size in (4, 99, 100)
    ]
    assert misses == [["never seen"], [], ["outside its guards"]]


@torch.no_grad()
def test_served_guards_make_dynamo_compile_again_past_them(graphs):
    options = {"post_grad_custom_post_pass": GuardOnSize()}
    build(graphs, Net, dynamic=True, options=options)
    torch.compiler.reset()
    strict = Graphs(graphs.store, MI300X, strict=True)
    model = torch.compile(
        Net(), backend=lambda gm, inputs: compile_graph(gm, inputs, strict, options=options)
    )
    model(dynamic_batch(5))
    model(dynamic_batch(99))
    with pytest.raises(StrictMiss, match="outside its guards"):
        model(dynamic_batch(100))


@pytest.mark.parametrize(
    ("make", "x", "reason", "words"),
    [
        (
            lambda: Net(16),
            torch.ones(4, 8),
            "other model",
            "['first']['weight'] is [16, 8] here, and was [8, 8]",
        ),
        (
            lambda: nn.Sequential(nn.Linear(8, 8, bias=False)),
            torch.ones(4, 8),
            "other model",
            "other tensors",
        ),
        (lambda: Net().double(), torch.ones(4, 8).double(), "other dtype", "float64 here, and was float32"),
        (Net, torch.ones(5, 8), "other shape", "L['x'] is [5, 8] here, and was [4, 8]"),
        (Net, torch.ones(8, 4).t(), "other input", "strides [1, 4]"),
    ],
)
def test_miss_says_what_differs(net_graphs, make, x, reason, words):
    model = make()
    result, misses = serve(net_graphs, model, x)
    assert words in misses[reason]
    torch.testing.assert_close(result, model(x))


def test_a_miss_is_compared_with_the_graph_of_its_own_grad_mode(graphs):
    def product(a_rather_long_name_for_an_input):
        return a_rather_long_name_for_an_input @ a_rather_long_name_for_an_input.T

    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            serve(graphs, product, torch.ones(4, 8))
    assert list(serve(graphs, product, torch.ones(6, 8))[1]) == ["other shape"]


def test_miss_names_the_other_option(net_graphs):
    _, misses = serve(net_graphs, Net(), torch.ones(4, 8), options={"epilogue_fusion": False})
    assert misses == {"other option": "epilogue_fusion is False here, and was True"}


def test_variable_that_torch_overlooks_is_in_the_key(net_graphs, monkeypatch):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    assert (
        "PYTORCH_MIOPEN_SUGGEST_NHWC is '1' here"
        in serve(net_graphs, Net(), torch.ones(4, 8))[1]["other option"]
    )


@pytest.mark.parametrize("is_released", [False, True])
def test_a_graph_that_was_built_in_ci_hits_elsewhere(graphs, monkeypatch, is_released):
    with monkeypatch.context() as patch, torch._functorch.config.patch(error_on_custom_op_aliasing=True):
        if is_released:  # whose key had that setting as it was
            patch.setattr(key, "SET_BY_CI", "")
        serve(graphs, torch.mm, torch.ones(4, 4), torch.eye(4))
    with torch._functorch.config.patch(error_on_custom_op_aliasing=False):
        assert serve(graphs, torch.mm, torch.ones(4, 4), torch.eye(4))[1] == {}


def test_settings_of_the_host_are_not_in_the_key(net_graphs):
    options = {"compile_threads": 3, "rocm.rocm_home": "/elsewhere", "strict_static_cuda_launcher": True}
    assert serve(net_graphs, Net(), torch.ones(4, 8), options=options)[1] == {}


@pytest.mark.parametrize("name", ["mi300a", "mi250"])
def test_miss_names_the_other_gpu(net_graphs, name):
    _, misses = serve(Graphs(net_graphs.store, PROFILES[name]), Net(), torch.ones(4, 8))
    assert misses["other GPU"].startswith("built for mi300x (gfx942 units=304")


def test_miss_names_the_other_torch(net_graphs, monkeypatch):
    here = key.local_software()
    monkeypatch.setattr(key, "local_software", lambda: Software("2.99", here.triton, here.python))
    assert here.torch in serve(net_graphs, Net(), torch.ones(4, 8))[1]["other torch"]


@pytest.mark.parametrize("damage", ["file", "head", "body"])
def test_damaged_entry_is_a_miss_and_is_replaced(net_graphs, damage):
    [(kind, name)], disk = net_graphs.log.entries, net_graphs.store.cache
    sound = disk.get(kind, name)
    if damage == "file":
        disk.main.file(kind, name).write_bytes(b"")
    else:
        disk.put(kind, name, b"[]\n" if damage == "head" else sound[:-100])
    assert list(serve(net_graphs, Net(), torch.ones(4, 8))[1]) == ["damaged"]
    assert serve(net_graphs, Net(), torch.ones(4, 8))[1] == {}


layout = {"transposed": False}


@torch.library.custom_op("torchext_tests::library_kernel", mutates_args=())
def library_kernel(x: torch.Tensor) -> torch.Tensor:
    return _result_like(x).copy_(x)


@library_kernel.register_fake
def _result_like(x):
    return x.new_empty(x.shape[::-1]).t() if layout["transposed"] else x.new_empty(x.shape)


def test_wrong_stride_assumption_is_caught_before_anything_is_mutated(graphs, monkeypatch):
    def step(counter, x):
        counter.add_(1)
        return library_kernel(x @ x.t() @ x) @ counter

    counter, x = torch.zeros(8, 8), torch.randn(4, 8)
    serve(graphs, step, counter, x)
    monkeypatch.setitem(layout, "transposed", True)
    FakeTensorMode.cache_clear()
    result, misses = serve(graphs, step, counter, x)
    assert "library_kernel.default gives [4, 8] with strides [1, 4] here" in misses["other layout"]
    assert counter.eq(2).all()
    torch.testing.assert_close(result, x @ x.t() @ x @ counter)
    assert serve(graphs, step, counter, x)[1] == {}


def test_graph_for_separate_inputs_is_not_served_to_overlapping_ones(graphs):
    def step(counter, x):
        counter.add_(1)
        return x @ x

    memory = torch.zeros(16, 8)
    serve(graphs, step, torch.zeros(8, 8), torch.zeros(8, 8))
    assert serve(graphs, step, memory[:8], memory[8:])[1] == {}
    memory.zero_()
    result, misses = serve(graphs, step, memory[:8], memory[:8])
    assert "inputs that overlap" in misses["other option"]
    assert result.eq(8).all()


def test_other_choice_of_attention_kernel_is_a_miss(graphs, monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    monkeypatch.setattr(
        key.overlooked, "settings", lambda *_: {}
    )  # as if the hardware had decided, not a switch
    serve(graphs, attend, x)
    strict = Graphs(graphs.store, MI300X, strict=True)
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        pytest.raises(StrictMiss, match=r"other layout: .* by plain arithmetic here; .*flash_attention"),
    ):
        serve(strict, attend, x)


def test_cpp_kernels_are_served_only_to_the_same_vector_instructions(graphs, monkeypatch):
    build(graphs, Gated, dynamic=True)
    monkeypatch.setitem(entry._HOST, "vector instructions", ("at::vec::", lambda: "another"))
    with pytest.raises(StrictMiss, match=r"other CPU: .* not another"):
        serve(Graphs(graphs.store, MI300X, strict=True), Gated(), dynamic_batch(4))


def test_entry_holds_no_path_of_inductors_and_no_variable(graphs, monkeypatch):
    monkeypatch.setenv("TORCH_SECRET_OF_THE_BUILD", "swordfish")
    with torch.no_grad():
        build(graphs, Net)
    data = graphs.store.get(*graphs.log.entries[0])
    assert b"swordfish" not in data
    assert torch._inductor.runtime.runtime_utils.cache_dir().encode() not in data


@pytest.mark.parametrize("role", [Role.VERIFY, Role.FORECAST])
def test_the_gate_and_forecasts_store_no_graph(graphs, role):
    graphs.role = role
    with torch.no_grad():
        build(graphs, Net)
    assert (graphs.log.entries, graphs.store.kinds()) == ([], [])


@torch.compiler.allow_in_graph
def opaque(x):
    return x @ x


def test_graph_that_cannot_be_stored_runs_and_is_reported(graphs):
    def double(graph):
        pass

    result, misses = serve(
        graphs, lambda x: x @ x, torch.eye(4), options={"post_grad_custom_post_pass": double}
    )
    assert result.equal(torch.eye(4))
    assert "post grad custom pass" in misses["cannot be stored"]
    assert "post grad custom pass" in graphs.log.refusals[0]


def test_graph_that_torch_cannot_cache_whole_is_stored_in_halves_as_they_are_called(graphs):
    x = torch.ones(3, 3, requires_grad=True)
    for expected in (["never seen"], []):
        result, misses = serve(graphs, lambda x: opaque(x), x)
        assert (list(misses), len(graphs.log.entries)) == (expected, 1)
        assert torch.autograd.grad(result, x, torch.ones(3, 3))[0].eq(6).all()
        assert len(graphs.log.entries) == 2
        graphs = Graphs(graphs.store, strict=True)
    assert not torch._functorch.config.force_non_lazy_backward_lowering
    with pytest.raises(StrictMiss, match=r"L\['x'\] is \[4, 4\] here, and was \[3, 3\]"):
        serve(graphs, lambda x: opaque(x), torch.ones(4, 4, requires_grad=True))


@torch.no_grad()
def test_node_leaves_a_frozen_graph_to_inductors_own_cache(graphs):
    torch._dynamo.utils.counters.clear()
    _, misses = serve(
        replace(graphs, role=Role.NODE), lambda x: x @ x, torch.ones(3, 3), options={"freezing": True}
    )
    assert "freezing" in misses["cannot be stored"]
    counters = torch._dynamo.utils.counters["inductor"]
    assert counters["fxgraph_cache_hit"] + counters["fxgraph_cache_miss"] == 1


def scaling(factor, inner=torch.mm):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ x

        @staticmethod
        def backward(ctx, gradient):
            return torch.addmm(gradient, inner(gradient, gradient), gradient, beta=factor, alpha=0)

    return lambda x: Scaled.apply(x)


def test_custom_autograd_function_is_stored_with_its_backward_in_the_key(graphs):
    x = torch.ones(4, 4, requires_grad=True)
    for factor, expected in [(2, ["never seen"]), (2, []), (3, ["other model"])]:
        result, misses = serve(graphs, scaling(factor), x)
        assert list(misses) == expected
        assert torch.autograd.grad(result, x, torch.ones(4, 4))[0].eq(factor).all()
    assert "lowered" in serve(graphs, scaling(2, lambda a, _: opaque(a)), x)[1]["never seen"]


def test_backward_that_does_not_compile_costs_a_forward_nothing(graphs, monkeypatch):
    compile_fx = torch._inductor.compile_fx
    stock = compile_fx.fx_codegen_and_compile

    def forward_only(*args, **kwargs):
        assert not kwargs["is_backward"], "no lowering"
        return stock(*args, **kwargs)

    monkeypatch.setattr(compile_fx, "fx_codegen_and_compile", forward_only)
    model, x = Net(), torch.randn(4, 8)
    torch.testing.assert_close(serve(graphs, model, x)[0], model(x))
    assert "its backward does not compile" in graphs.log.refusals[0]


@torch.no_grad()
@pytest.mark.parametrize("has_uuid", [False, True])
def test_a_pass_before_autograd_changes_the_graph_once(graphs, has_uuid):
    def transpose(graph):
        [output] = graph.find_nodes(op="output")
        with graph.inserting_before(output):
            output.args = ((graph.call_method("t", output.args[0]),),)

    class Named(CustomGraphPass):
        __call__, uuid = staticmethod(transpose), staticmethod(lambda: "transpose")

    x, y = torch.randn(4, 8), torch.randn(8, 4)
    with torch._inductor.config.patch(pre_grad_custom_pass=Named() if has_uuid else transpose):
        for graphs.role in (Role.BUILD, Role.VERIFY, Role.NODE):
            torch.testing.assert_close(serve(graphs, lambda x, y: x @ y, x, y)[0], (x @ y).T)


def test_missing_hook_point_is_one_warning_on_a_node_and_an_error_elsewhere(graphs, monkeypatch, caplog):
    monkeypatch.delattr(pad_mm, "_should_pad")
    model, x = Net(), torch.randn(4, 8)

    def run(graphs):
        torch.compiler.reset()
        return torch.compile(model, backend=lambda gm, inputs: compile_graph(gm, inputs, graphs))(x)

    with caplog.at_level(logging.WARNING, "torchext"):
        for _ in range(2):
            torch.testing.assert_close(run(replace(graphs, role=Role.NODE)), model(x))
    assert caplog.text.count("_should_pad does not exist") == 1
    for refusing in (graphs, replace(graphs, role=Role.VERIFY), replace(graphs, role=Role.NODE, strict=True)):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
            run(refusing)
        assert isinstance(raised.value.inner_exception, UnsupportedError)


def test_torch_is_left_as_it_was(net_graphs):
    from torch._functorch._aot_autograd import autograd_cache

    serve(net_graphs, Net(), torch.ones(4, 8))
    for patched in (
        autograd_cache.autograd_cache_key,
        autograd_cache.AOTAutogradCachePickler,
        autograd_cache.AOTAutogradCache.save,
        autograd_cache.AOTAutogradCache._lookup,
        FakeTensorMode.dispatch,
    ):
        assert patched.__module__.startswith("torch.")
    assert not torch._functorch.config.bundled_autograd_cache
