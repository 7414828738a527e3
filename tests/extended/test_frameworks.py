"""Others' frameworks build and pass the gate. Each is skipped unless it is installed."""

import json
import os
import sys
from importlib.util import find_spec

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from support.offline import offline
from support.sandbox import in_namespaces

COMMANDS = tools.TESTS / "support/commands"
TITAN = os.environ.get("TORCHEXT_TEST_TITAN")  # a checkout, for its tokenizer and its data


# The table in docs/libraries.md: each library's package, and the command of a job that has some ranks.
LIBRARIES = {
    "lightning": "python {script} {ranks}",
    "trl": "accelerate launch --num_processes {ranks} {script}",
    "ray": "python {script} {ranks}",
    "deepspeed": "deepspeed --no_local_rank --num_gpus {ranks} {script} 2",
    "torchao": "python {script}",
    "megatron": "torchrun --nproc-per-node {ranks} {script}",
}


def gate(machine, directory, flags, job, gpus=("mi250", "mi300x")):
    pack, env = directory / "job.pack", {"XDG_STATE_HOME": directory / "state", "TORCHEXT_CODEGEN": "triton"}
    built = machine.torchext(
        "build", "--arch", ",".join(gpus), "-o", pack, *flags, "--", *job, env=env, timeout=3600
    )
    print(built.stdout.partition("profiles:")[2])
    gated = machine.torchext("verify", pack, "--json", *flags, "--", *job, env=env, timeout=3600)
    starts = json.loads(gated.stdout)["starts"]
    assert [(start["ok"], start["graph_hits"] > 0) for start in starts] == [(True, True)] * len(gpus)
    return pack, starts[-1]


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


@pytest.mark.parametrize(
    ("library", "ranks"),
    [
        (name, ranks)
        for ranks in (1, 2)
        for name, line in LIBRARIES.items()
        if ranks == 1 or "{ranks}" in line
    ],
)
def test_a_librarys_job(tmp_path, monkeypatch, library, ranks):
    """The stand-in node has no RCCL, so only a job of one rank can start there."""
    if not find_spec("ray.train" if library == "ray" else library) or not find_spec("pandas"):
        pytest.skip("needs the packages of scripts/programs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)

    def job(*script):
        words = LIBRARIES[library].format(script="\0", ranks=ranks).split()
        return [*words[: (at := words.index("\0"))], *script, *words[at + 1 :]]

    script = COMMANDS / f"with_{library}.py"
    pack, gated = gate(RocmNode(tmp_path, []), tmp_path, ["--gpus", ranks], job(script), ["mi300x"])
    refused = [each for each in gated["run"]["refused"] if not each["is_vacant"]]
    assert (gated["run"]["ending"], refused) == ("the command ended", [])
    if ranks == 1:
        strictly = ["run", "--pack", pack, "--strict", "--no-log", "--json", "--", *in_namespaces("-rn")]
        done = RocmNode(tmp_path, [MI300X]).torchext(
            *strictly,
            *job(tools.TESTS / "support/node/eagerly.py", script),
            env={"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'},  # it has no rocm_smi for Ray to ask
            timeout=1800,
        )
        counts = json.loads(done.stdout)["stats"]
        assert (counts["details"], counts["graph_hits"]) == ([], gated["graph_hits"])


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
