"""Others' frameworks build for two GPUs and pass the gate. Each is skipped unless it is installed."""

import json
import os
import sys
from importlib.util import find_spec

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode

COMMANDS = tools.TESTS / "support/commands"
TITAN = os.environ.get("TORCHEXT_TEST_TITAN")  # a checkout, for its tokenizer and its data


def gate(machine, directory, flags, job):
    pack, env = directory / "job.pack", {"XDG_STATE_HOME": directory / "state", "TORCHEXT_CODEGEN": "triton"}
    built = machine.torchext(
        "build", "--arch", "mi250,mi300x", "-o", pack, *flags, "--", *job, env=env, timeout=3600
    )
    print(built.stdout.partition("profiles:")[2])
    gated = machine.torchext("verify", pack, "--json", *flags, "--", *job, env=env, timeout=3600)
    starts = json.loads(gated.stdout)["starts"]
    assert [(start["ok"], start["graph_hits"] > 0) for start in starts] == [(True, True)] * 2
    return pack, starts[1]


@pytest.mark.parametrize(
    ("package", "script", "arguments"),
    [
        ("torch", "../../../examples/train.py", []),
        ("accelerate", "trainer.py", []),
        ("peft", "trainer.py", ["lora"]),
        ("transformers", "generate.py", []),
        ("sentence_transformers", "sentences.py", []),
        ("diffusers", "diffusion.py", []),
    ],
)
def test_it_starts_a_node_under_strict(tmp_path, monkeypatch, package, script, arguments):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    monkeypatch.chdir(tmp_path)
    job = [COMMANDS / script, *arguments]
    pack, gated = gate(RocmNode(tmp_path, []), tmp_path, [], [sys.executable, *job])
    strictly = ["run", "--pack", pack, "--strict", "--no-log", "--json", "--"]
    done = RocmNode(tmp_path, [MI300X]).torchext(
        *strictly, sys.executable, "-m", "support.node.eagerly", *job, timeout=1800
    )
    counts = json.loads(done.stdout)["stats"]
    assert (counts["details"], counts["graph_hits"]) == ([], gated["graph_hits"])
    peak = int(done.stderr.rpartition("peak ")[2].split()[0])
    print(f"forecast {gated['run']['peak_memory']}, and the node's {peak}")
    assert gated["run"]["peak_memory"] == pytest.approx(peak, rel=0.1)


@pytest.mark.skipif(
    not (TITAN and find_spec("torchtitan")), reason="needs TorchTitan and $TORCHEXT_TEST_TITAN"
)
@pytest.mark.parametrize(
    "layout",
    [
        "llama3 llama3_debugmodel --parallelism.tensor_parallel_degree 2",
        "llama3 llama3_debugmodel --parallelism.pipeline_parallel_degree 2 --training.disable_cuda_graphs",
        "deepseek_v3 deepseek_v3_debugmodel --parallelism.expert_parallel_degree 4 "
        "--training.disable_cuda_graphs",
    ],
)
def test_torchtitan_as_128_ranks(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(TITAN)
    module, config, *flags = layout.split()
    job = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 16, "--nproc-per-node", 8]
    job += ["-m", "torchtitan.train", "--module", module, "--config", config, "--compile.enable", *flags]
    _, gated = gate(RocmNode(tmp_path, []), tmp_path, ["--steps", 2], job)
    assert gated["run"]["world_size"] == 128
