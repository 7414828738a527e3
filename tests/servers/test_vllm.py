"""Unmodified `vllm serve` is built with no GPU, gated, and started on the stand-in node: scripts/servers."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest

from support.fake_hip import MI250, MI300X
from support.servers import machine, serving
from torchext.servers import traffic

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
COMPILED = ("Dynamo bytecode transform", "Compiling a graph")  # in vLLM's log
# For the builds, the KV cache is under 2 GiB on an MI250 and over it on an MI300X. The nodes have it the other way.
BUILT_WITH = ["--gpu-memory-utilization", 0.02]
NODES = {MI250: ["--kv-cache-memory-bytes", 5_000_000_000], MI300X: ["--kv-cache-memory-bytes", 500_000_000]}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return machine(tmp_path_factory.mktemp("builder"), [])


def model(kind, directory, weights=False):
    from support.servers import models

    return models.save(kind, directory, weights)


def torchext(builder, *arguments):
    done = builder.torchext(*arguments, env={"TORCHEXT_CODEGEN": "triton"}, timeout=3600, check=False)
    assert done.stdout.startswith("{"), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("kind", "ranks", "quantization"),
    [
        *((kind, ranks, "bf16") for kind in ("llama", "experts") for ranks in (1, 2)),
        *((kind, 1, "fp8") for kind in ("llama", "experts")),
    ],
)
def test_a_server_starts_and_answers_without_compiling(builder, tmp_path, kind, ranks, quantization):
    flags = ["--tensor-parallel-size", ranks, "--jit-monitor-mode", "error"]
    flags += ["--quantization", "fp8"] if quantization == "fp8" else []
    command = ["--json", "--", "vllm", "serve", model(kind, tmp_path / "bare"), *flags, *BUILT_WITH]
    pack = tmp_path / "model.pack"
    built = torchext(builder, "build", "--arch", "mi250,mi300x", "-o", pack, *command)
    assert built.get("graphs") == 2 * ranks, built
    assert all(run["requests"] > 200 and run["world_size"] == ranks for run in built["runs"])

    for start in torchext(builder, "verify", pack, *command)["starts"]:
        assert (start["details"], start["graph_hits"], start["run"]["requests"]) == ([], ranks, 50)

    elsewhere = model(kind, tmp_path / "with weights", weights=True)

    def on_node(gpu):
        node = machine(tmp_path, [gpu._replace(target_id=gpu.target_id.replace("xnack-", "xnack+"))] * ranks)
        variables = {"VLLM_LOOPBACK_IP": "127.0.0.1", "VLLM_ENGINE_READY_TIMEOUT_S": 999}
        with serving(
            node, ["--pack", pack, "--strict"], [elsewhere, *flags, *NODES[gpu]], variables
        ) as server:
            plan = partial(traffic.for_the_gate, [{"prompt_logprobs": 3}], seed=gpu.compute_units)
            answers = (
                [response.status_code for _, response in traffic.exchange(server.port, plan)]
                if server.seconds
                else []
            )
        assert answers == [200] * 50, server.log
        assert (server.stats["details"], server.stats["builds"], server.stats["graph_hits"]) == ([], 0, ranks)
        assert not any(words in server.log for words in COMPILED)

    with ThreadPoolExecutor() as pool:
        list(pool.map(on_node, NODES))
