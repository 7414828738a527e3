"""torch.compile(backend="multiarch") on a machine without an AMD GPU, and the builds behind it."""

import subprocess
import sys
import textwrap

import pytest
import torch

import torchext
from support import forecast_models
from support.inductor_cpu import shared_inductor_cache  # noqa: F401
from support.inductor_node import on_node
from torchext import settings
from torchext._backend import multiarch
from torchext.building import forecasts
from torchext.hooks import triton_hook
from torchext.job import journal
from torchext.store import Store


@pytest.fixture(autouse=True)
def _a_job_of_its_own(monkeypatch, tmp_path_factory):
    monkeypatch.setenv(journal.VARIABLE, str(tmp_path_factory.mktemp("journal")))
    monkeypatch.setenv(settings.CODEGEN, "triton")
    torch.compiler.reset()


@pytest.fixture
def fleets(monkeypatch):
    """The fleet of each graph, in place of its build."""
    asked = []
    monkeypatch.setattr(
        multiarch, "forecast", lambda *given: lambda: asked.append([p.name for p in given[-1]])
    )
    return asked


def product(x):
    return x @ x


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_model_runs_as_under_inductor_and_the_fleet_gets_what_a_node_will_ask_for(dynamic):
    model, [x] = forecast_models.two_graphs()
    results = []
    for arguments in ({"backend": "multiarch", "options": {"archs": ["mi250"]}}, {}):
        output = torch.compile(model, dynamic=dynamic, **arguments)(x)
        results.append((output, torch.autograd.grad(output.sum(), model.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert triton_hook.active() is None

    torchext.wait()
    of_the_cpu = {"binaries/any", "helpers", "modules/any"}  # a dynamic graph may have a kernel there
    assert {*Store.open().kinds()} - of_the_cpu == {"forecasts", "kernels", "recipes"}
    node = torchext.prebuild(
        forecast_models.two_graphs, "mi250", train=True, dynamic="all" if dynamic else "auto"
    )
    assert node.built == 0
    assert node.cached == len(list(Store.open().keys("kernels"))) > 0


def test_graph_that_was_built_starts_no_worker_until_its_kernels_are_gone(monkeypatch):
    waiting, store = [], Store.open()
    monkeypatch.setattr(forecasts.queue, "submit", lambda *task: waiting.append(task[2:]))
    for _ in range(3):  # a process's first compile leaves some of torch's settings marked as set
        torch.compiler.reset()
        model, [x] = forecast_models.two_graphs()
        torch.compile(model, backend="multiarch", options={"archs": "mi250"})(x)
    first_run, second_run = waiting[2:4], waiting[4:]
    first_run[0][0]([graph for _, graph in first_run])
    assert all(forecasts._is_built(graph.key, store.cache) for _, graph in second_run)
    store.cache.main.file("kernels", next(store.keys("kernels"))).unlink()
    assert not any(forecasts._is_built(graph.key, store.cache) for _, graph in second_run)


def test_modes_and_options_reach_inductor(fleets, monkeypatch):
    patches = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda gm, _, **named: patches.append(named["config_patches"]) or gm,
    )
    torch.compile(product, backend="multiarch", mode="max-autotune")(torch.eye(2))
    torch.compile(product, backend="multiarch", options={"archs": "MI300A", "epilogue-fusion": False})(
        torch.eye(2)
    )
    assert patches == [torch._inductor.list_mode_options("max-autotune"), {"epilogue_fusion": False}]
    assert fleets == [["mi250", "mi300x"], ["mi300a"]]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"archs": "mi3000x"}, "did you mean mi300x"), ({"fusion": 1}, "Unexpected optimization")],
)
def test_bad_option_is_refused_before_any_work(fleets, options, words):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=words):
        torch.compile(product, backend="multiarch", options=options)(torch.eye(2))
    assert fleets == []


def test_reset_drops_cuda_graphs(fleets, monkeypatch):
    resets = []
    monkeypatch.setattr("torch._inductor.cudagraph_trees.reset_cudagraph_trees", lambda: resets.append(1))
    torch.compile(product, backend="multiarch", mode="reduce-overhead")(torch.eye(2))
    multiarch.reset()
    assert resets == [1]


def test_failed_build_warns_once_and_wait_raises_while_the_model_runs(tmp_path):
    program = """
        import torch

        @torch.library.custom_op("script::same", mutates_args=())
        def same(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        same.register_fake(lambda x: torch.empty_like(x))
        model = torch.compile(lambda x: same(x), backend="multiarch")  # found without importing torchext
        print(model(torch.ones(2)).tolist())
        import torchext
        try:
            torchext.wait()
        except torchext.BuildError as error:
            print(error)
        print(model(torch.ones(1, 3)).tolist())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("[1.0, 1.0]\n")
    assert done.stdout.endswith("[[1.0, 1.0, 1.0]]\n")
    assert "script::same is defined in the main script" in done.stdout
    assert done.stderr.count("a build for the rest of the fleet failed") == 1


def run_with_user_kernel():
    import torch

    model, [x] = forecast_models.user_kernel()
    torch._inductor.config.strict_static_triton_launcher = False
    with torch.no_grad():
        torch.compile(model, backend="multiarch", options={"archs": "mi250"})(x.to("cuda:3"))
    torchext.wait()
    return torchext.stats()


@pytest.mark.slow
def test_node_builds_its_own_slice_and_the_rest_of_the_fleet_behind_it():
    assert on_node(run_with_user_kernel).builds == 1
    report = torchext.prebuild(forecast_models.user_kernel, "mi250,mi300x")
    assert (report.built, report.cached) == (0, 2)
