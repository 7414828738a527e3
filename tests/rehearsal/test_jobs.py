"""Whole jobs, each of which starts torch many times."""

import json
import os
import sys

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode

pytestmark = pytest.mark.slow
COMMANDS = tools.TESTS / "support/commands"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")


def build(*arguments, arch="mi300x"):
    return tools.document("build", "--arch", arch, "-o", "job.pack", *arguments)


def test_ranks_hear_each_other_and_a_pipelines_stages_are_found():
    report = build("--", *TORCHRUN, "--nnodes", 2, "--nproc-per-node", 2, COMMANDS / "talking.py")
    assert (report["runs"][0]["ranks"], len(report["kernels"])) == ([0, 1, 2, 3], 2)


def test_graphs_from_a_fake_group_give_eagers_losses_on_real_ranks(tmp_path):
    """They are CPU graphs, which the stand-in node computes. Some of its ranks were not traced."""
    job = [
        *TORCHRUN,
        "--nproc-per-node",
        4,
        "--master-addr",
        "127.0.0.1",
        COMMANDS / "parallel.py",
        "ddp",
        "fsdp",
        "tensor",
    ]
    env = {"DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    done = RocmNode(tmp_path, []).torchext(
        "build", "--arch", "mi300x", "-o", "job.pack", "--json", "--", *job, env=env, timeout=900
    )
    assert json.loads(done.stdout)["runs"][0]["world_size"] == 4
    done = RocmNode(tmp_path, [MI300X]).torchext(
        "run", "--pack", "job.pack", "--json", "--", *job, env=env, timeout=900
    )
    ranks = [json.loads(line) for line in done.stderr.splitlines() if line.startswith('{"ddp"')]
    assert len(ranks) == 4
    for eager, compiled in (pair for rank in ranks for pair in rank.values()):
        assert compiled == pytest.approx(eager, rel=1e-5)
        assert len(set(eager)) == 3
    counts = json.loads(done.stdout)["stats"]
    assert (counts["details"], counts["module_hits"] > 0) == ([], True)
    assert counts["graph_hits"] == 4 * (3 * 2 + 1 + 2)  # DDP has three pieces


def test_the_gate_passes_ranks_that_were_not_traced_and_fails_another_layout():
    job = [*TORCHRUN, "--nproc-per-node", 2, "--nnodes", 64, COMMANDS / "parallel.py", "tensor"]
    assert build("--", *job)["runs"][0]["ranks"] == [0, 1, 126, 127]
    [start] = tools.document("verify", "job.pack", "--ranks", 37, "--", *job)["starts"]
    assert (start["ok"], {37, 64} <= set(start["run"]["ranks"])) == (True, True)
    done = tools.torchext(
        "verify",
        "job.pack",
        "--nnodes",
        1,
        "--nproc-per-node",
        1,
        "--",
        sys.executable,
        COMMANDS / "parallel.py",
        "ddp",
    )
    assert (done.returncode, "would compile on mi300x" in done.stdout) == (1, True)


LARGE = """
import resource, sys, torch, safetensors.torch
layers = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384, bias=False) for _ in range(20)))  # 20 GiB
optimizer = torch.optim.AdamW(layers.bfloat16().cuda().float().parameters())
torch.compile(layers[0])(layers(torch.empty(8, 16384, device="cuda"))).sum().backward()
optimizer.step()
safetensors.torch.save_file(layers[:5].state_dict(), "model.safetensors")
torch.save(layers[:5].state_dict(), "model.pt")
for weights in (torch.load("model.pt", map_location="cpu"), safetensors.torch.load_file("model.safetensors")):
    kept = [each.half() for each in weights.values()]
print("resident", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_a_large_model_takes_no_memory_here_and_is_too_large_for_one_gpu():
    pytest.importorskip("safetensors")
    done = tools.torchext(
        "build", "--arch", "mi250,mi300x", "--log", "log", "--", sys.executable, "-c", LARGE
    )
    assert ("warning: it will not fit mi250" in done.stderr, "fit mi300x" in done.stderr) == (True, False), (
        done.stderr
    )
    with open("log") as log:
        assert [int(line.split()[-1]) < 3 << 20 for line in log if "resident" in line] == [True, True]
    assert not os.path.exists("model.pt")


def test_a_script_that_goes_on_is_stopped_when_it_compiles_no_more():
    [run] = build("--idle", 3, "--", sys.executable, COMMANDS / "training.py")["runs"]
    assert (run["ending"], run["steps"] > 3) == ("nothing new was compiled for 3 s", True)


SIZES = """
import sys, torch
compiled = torch.compile(lambda x, steps: x.sin() + steps)
for size in map(int, sys.argv[1:]):
    compiled(torch.empty(size, 8, device="cuda"), size)
"""


@pytest.mark.parametrize("flags", [["--any-size"], []])
def test_a_dynamic_graph_serves_a_first_input_where_the_build_says_so(tmp_path, flags):
    RocmNode(tmp_path, []).torchext(
        "build", "--arch", "mi300x", "-o", "job.pack", *flags, "--", sys.executable, "-c", SIZES, 4, 6
    )
    strictly = ["run", "--pack", "job.pack", "--strict", "--", sys.executable, "-c", SIZES, 77, 4]
    done = RocmNode(tmp_path, [MI300X]).torchext(*strictly, check=False)
    assert (done.returncode, "StrictMiss" in done.stderr) == ((0, False) if flags else (1, True)), done.stderr


def test_lengths_that_differ_by_rank_cost_two_runs_and_the_pack_serves_another_rank(tmp_path):
    script = [COMMANDS / "lengths.py", *(["ddp"] if tools.EXTENDED else [])]
    flags = ["--json", "--arch", "mi300x", "-o", "job.pack", "--nnodes", 128]
    report = json.loads(
        RocmNode(tmp_path, []).torchext("build", *flags, "--", sys.executable, *script).stdout
    )
    assert report["runs"][0]["ranks"] == [0, 1023]
    assert any("sizes differ by rank" in note for note in report["notes"])
    strictly = ["run", "--json", "--pack", "job.pack", "--strict", "--", sys.executable, *script]
    counts = json.loads(RocmNode(tmp_path, [MI300X]).torchext(*strictly, env={"RANK": 5}).stdout)["stats"]
    assert (counts["details"], counts["graph_hits"] > 0) == ([], True)


def test_the_example_trains_with_evaluation_and_a_short_last_batch():
    job = [sys.executable, tools.TESTS.parent / "examples/train.py"]
    assert build("--", *job)["graphs"] == 3
    assert tools.document("verify", "job.pack", "--", *job)["ok"]
