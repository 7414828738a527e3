"""What torch's own key overlooks, or holds to no purpose."""

import gc
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch._inductor import lowering, pattern_matcher
from torch._inductor.fx_passes import post_grad
from torch.testing._internal.distributed.fake_pg import FakeStore

from support import tools
from support.inductor_cpu import Graphs, compile_graph, serve, shared_inductor_cache  # noqa: F401
from support.tensor_parallel import layer_and_shards
from torchext import StrictMiss
from torchext.graphs.structure import Structure, users_text
from torchext.hooks import triton_hook
from torchext.lookup.kernel import KernelServer
from torchext.lookup.role import Role
from torchext.patching import Patches
from torchext.store import Store

aten = torch.ops.aten
X = torch.arange(16.0).reshape(4, 4)


@pytest.fixture
def graphs():
    return Graphs(Store.open())


def square(x):
    return x @ x


def test_names_of_variables_are_not_in_the_key(graphs):
    def renamed(y):
        product = y @ y
        return product  # noqa: RET504

    serve(graphs, square, X)
    assert serve(graphs, renamed, X)[1] == {}


@contextmanager
def matmul_lowered_as(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(lowering.lowerings, aten.mm.default, function)
        yield


@contextmanager
def matmul_replaced_by(function):
    pattern = pattern_matcher.CallFunction(aten.mm.default, pattern_matcher.Arg(), pattern_matcher.Arg())
    matcher = post_grad.pass_patterns[0]
    pattern_matcher.register_lowering_pattern(pattern, pass_dict=matcher)(lambda _, a, b: function(a, b))
    yield
    matcher.patterns["call_function", aten.mm.default].pop()


@pytest.mark.parametrize("registered", [matmul_lowered_as, matmul_replaced_by])
def test_what_another_library_registers_with_inductor_is_in_the_key(graphs, registered):
    serve(graphs, square, X)
    with registered(lambda a, _: lowering.permute(a, [1, 0])):
        result, misses = serve(graphs, square, X)
        assert result.equal(X.t())
        assert "is new" in misses["other option"]
        assert serve(graphs, square, X)[1] == {}
    with registered(lambda a, _: lowering.permute(a, [0, 1])):
        assert serve(graphs, square, X)[0].equal(X)


def test_a_parameter_that_is_not_aligned_is_in_the_key(graphs):
    model = nn.Linear(4, 4, bias=False).requires_grad_(False)
    serve(graphs, model, X)
    model.weight = nn.Parameter(torch.ones(17)[1:].view(4, 4), requires_grad=False)
    assert "not aligned" in serve(graphs, model, X)[1]["other option"]


def test_an_inputs_offset_is_in_the_key_of_a_graph_that_addresses_its_storage(graphs):
    def window(x):
        return x.as_strided((2, 2), (1, 2), 1) @ X[:2, :2]

    first, second = X.view(2, 8)
    serve(graphs, window, first)
    assert "storage offsets" in serve(graphs, window, second)[1]["other option"]


def test_the_pieces_that_ddp_makes_are_stored(graphs, request, monkeypatch):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    # On torch 2.15 a collection between pieces clears DDP's flag, which breaks stock Inductor too.
    gc.disable()
    request.addfinalizer(gc.enable)
    model, x = Model(*(nn.Linear(512, 512, bias=False) for _ in range(3))), torch.randn(4, 512)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    for each in (graphs, Graphs(graphs.store, strict=True)):
        torch.compiler.reset()
        model.zero_grad()
        torch.compile(parallel, backend=partial(compile_graph, graphs=each))(x).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, expected)
        assert len(each.log.entries) > 2


def test_the_type_that_a_custom_operator_gives_is_checked(graphs):
    def define(dtype):
        @torch.library.custom_op("torchext_tests::cast", mutates_args=())
        def cast(x: torch.Tensor) -> torch.Tensor:
            return x.to(dtype, copy=True)

        cast.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
        torch._subclasses.FakeTensorMode.cache_clear()
        return lambda x: cast(x)

    serve(graphs, define(torch.float16), X)
    assert "gives torch.int32 here" in serve(graphs, define(torch.int32), X)[1]["other layout"]


def kernel_with(default=1, **tuning):
    @triton.jit
    def add(x, STEP: tl.constexpr = default):
        tl.atomic_add(x, STEP)

    return triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [], **tuning)(add)


def structure_of(target, index=0, **kwargs):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(target, (), kwargs))
    gm = torch.fx.GraphModule({}, graph)
    structure = Structure(gm, repr, index, (), ["trace"])
    return repr((structure.digest, structure.parts)), list(users_text(gm))


def launch_of(kernel, index=0, **constants):
    places = kernel_side_table.add_kernel(kernel), kernel_side_table.add_constant_args(constants)
    return structure_of(
        triton_kernel_wrapper_mutation, index, kernel_idx=places[0], constant_args_idx=places[1]
    )


def test_all_that_inductor_reads_of_a_users_kernel_is_in_the_key_and_its_place_in_the_table_is_not():
    kernels = [
        kernel_with(),
        kernel_with(2),
        kernel_with(reset_to_zero=["x"]),
        kernel_with(restore_value=["x"]),
    ]
    assert len({launch_of(kernel)[0] for kernel in kernels}) == len(kernels)
    assert launch_of(kernel_with())[0] == launch_of(kernel_with())[0]


def test_a_device_is_taken_out_of_the_key_and_text_that_looks_like_one_is_not():
    devices = [(0, torch.device("cuda", 0)), (3, torch.device("cuda", 3)), (3, "cuda:3"), (3, 3)]
    assert len({structure_of(torch.ones, index, device=device)[0] for index, device in devices}) == 1
    assert structure_of(torch.ones, 3, device="cuda:0")[0] != structure_of(torch.ones, 0, device="cuda:0")[0]
    first, last = (launch_of(kernel_with(), index, NAME=f"cuda:{index}") for index in (0, 3))
    assert first[0] != last[0]
    assert "cuda:3" in last[1]


@pytest.mark.parametrize(("role", "expected"), [(Role.BUILD, []), (Role.NODE, ["other CPU"])])
def test_a_reduction_on_the_cpu_is_right_with_more_threads_than_it_was_compiled_for(
    graphs, role, expected, monkeypatch, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("os.cpu_count", lambda: 2)  # Inductor then leaves the number out of its pragma
    graphs.role, x = role, torch.zeros(1 << 20, dtype=torch.int32)
    for threads in (2, 8):
        torch.set_num_threads(threads)
        result, misses = serve(graphs, lambda x: (x + 1).sum(), x)
        assert result == x.numel()
    assert list(misses) == expected


def test_a_tensor_parallel_graph_for_any_rank_gets_its_own_mesh(graphs, request):
    if hasattr(torch.compiler.config, "compile_on_one_rank"):
        request.addfinalizer(partial(setattr, torch.compiler.config, "compile_on_one_rank", False))
        torch.compiler.config.compile_on_one_rank = True
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    request.addfinalizer(torch.distributed.destroy_process_group)
    for expected in (["never seen"], []):
        result, misses = serve(graphs, *layer_and_shards(X))
        assert (result.shape, list(misses)) == (X.shape, expected)


@pytest.mark.slow
def test_two_ranks_get_eagers_result_from_stored_tensor_parallel_graphs(tmp_path):
    for strict in "01":
        program = [sys.executable, "-m", "support.tensor_parallel", tmp_path / strict, strict]
        ranks = [subprocess.Popen([*program, rank], cwd=tools.TESTS) for rank in "01"]
        assert [rank.wait(300) for rank in ranks] == [0, 0]


@contextmanager
def autocast_on_the_gpu():
    before = torch.get_autocast_dtype("cuda")
    with torch.no_grad(), ExitStack() as undo:
        undo.callback(torch.set_autocast_enabled, "cuda", False)
        undo.callback(torch.set_autocast_dtype, "cuda", before)
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        yield


@pytest.mark.parametrize(
    ("setting", "arguments", "words"),
    [
        (torch.enable_grad, {}, "built without --train"),
        (torch.no_grad, {"mode": "reduce-overhead"}, "build it with --mode reduce-overhead"),
        (autocast_on_the_gpu, {}, "build it with --autocast bfloat16"),
    ],
)
def test_a_miss_names_the_flag_of_the_build(graphs, setting, arguments, words):
    model = nn.Linear(4, 4, bias=False)
    with torch.no_grad():
        serve(graphs, model, X)
    with setting(), pytest.raises(StrictMiss, match=words):
        serve(Graphs(graphs.store, strict=True), model, X, **arguments)


def test_a_miss_names_the_precision_as_it_is_set(graphs, request):
    serve(graphs, square, X)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with pytest.raises(
        StrictMiss, match=r'torch\.set_float32_matmul_precision is "high" here, and was "highest"'
    ):
        serve(Graphs(graphs.store, strict=True), square, X)


def test_a_miss_names_the_tensor_that_differs(graphs):
    serve(graphs, lambda tokens, mask: tokens @ mask, X, X.clone())
    with pytest.raises(StrictMiss, match=r"L\['positions'\] only here; L\['mask'\] only there"):
        serve(
            Graphs(graphs.store, strict=True),
            lambda tokens, positions: (tokens @ positions, 1, positions.t()),
            X,
            X.clone(),
        )


def test_a_miss_is_not_blamed_on_what_the_same_job_has_built(graphs):
    with Patches() as patches:
        triton_hook.serve(patches, KernelServer(graphs.store))
        assert [list(serve(graphs, square, torch.ones(size, size))[1]) for size in (2, 3)] == [
            ["never seen"]
        ] * 2
    assert list(serve(graphs, square, X)[1]) == ["other shape"]


def test_no_recording_is_advised_for_a_graph_that_cannot_be_stored(graphs):
    with pytest.raises(StrictMiss, match="cannot be stored: freezing") as raised, torch.no_grad():
        serve(Graphs(graphs.store, strict=True), square, X, options={"freezing": True})
    assert "record" not in str(raised.value)
