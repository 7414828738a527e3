"""Unmodified `vllm serve` is built with no GPU, gated, and started on the stand-in node: scripts/servers."""

import functools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from support.fake_hip import MI250, MI300X, MI355X
from support.servers import machine, serving
from torchext.libraries import traffic

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
COMPILED = ("Dynamo bytecode transform", "Compiling a graph")  # in vLLM's log
GPUS = {"mi250": MI250, "mi300x": MI300X, "mi355x": MI355X}
# The builds' KV cache is under 2 GiB on an MI250, and over it on the others. The nodes' is on the other side.
BUILT_WITH = ["--gpu-memory-utilization", 0.025]
SMALL = ("--max-num-seqs", 64, "--max-num-batched-tokens", 512, "--cudagraph-capture-sizes", 1, 4)
SMALL += ("--jit-monitor-mode", "error")
KV_BYTES = {"mi250": 4_400_000_000, "mi300x": 300_000_000, "mi355x": 300_000_000}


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


@pytest.fixture(scope="module")
def build(builder, tmp_path_factory):
    @functools.cache
    def build(kind, gpus, *flags):
        directory = tmp_path_factory.mktemp(kind)
        command = ["--json", "--", "vllm", "serve", model(kind, directory / "bare"), *flags, *BUILT_WITH]
        pack = directory / "model.pack"
        return pack, command, torchext(builder, "build", "--arch", gpus, "-o", pack, *command)

    return build


def flags_for(ranks, *more):
    return ("--tensor-parallel-size", ranks, "--jit-monitor-mode", "error", *more)


@pytest.mark.parametrize(
    ("kind", "ranks", "gpus", "more"),
    [
        *((kind, ranks, "mi250,mi300x", "") for kind in ("llama", "experts") for ranks in (1, 2)),
        # Their fp8 types differ. vLLM refuses fp8 on an MI250.
        *((kind, 1, "mi300x,mi355x", "--quantization fp8") for kind in ("llama", "experts")),
    ],
)
def test_a_server_starts_and_answers_without_compiling(builder, build, tmp_path, kind, ranks, gpus, more):
    flags = flags_for(ranks, *more.split())
    pack, command, built = build(kind, gpus, *flags)
    assert built.get("graphs") == 2 * ranks, built
    assert all(run["requests"] > 200 and run["world_size"] == ranks for run in built["runs"])

    gated = torchext(builder, "verify", pack, *command)["starts"]
    assert [(each["details"], each["graph_hits"], each["run"]["requests"]) for each in gated] == [
        ([], ranks, 50)
    ] * 2

    elsewhere = model(kind, tmp_path / "with weights", weights=True)

    def on_node(name):
        gpu = GPUS[name]._replace(target_id=GPUS[name].target_id.replace("xnack-", "xnack+"))
        arguments = [elsewhere, *flags, "--kv-cache-memory-bytes", KV_BYTES[name]]
        variables = {"VLLM_ENGINE_READY_TIMEOUT_S": 999}
        plan = functools.partial(traffic.for_the_gate, [{"prompt_logprobs": 3}], seed=gpu.compute_units)
        node = machine(tmp_path, [gpu] * ranks)
        with serving(node, ["--pack", pack, "--strict"], arguments, variables) as server:
            answers = traffic.exchange(server.port, plan) if server.seconds else []
            codes = [response.status_code for _, response in answers]
        assert codes == [200] * 50, server.log
        assert (server.stats["details"], server.stats["builds"], server.stats["graph_hits"]) == ([], 0, ranks)
        assert not any(words in server.log for words in COMPILED)
        assert not (node.directory / "vllm/modelinfos").exists()  # so it has inspected no class

    with ThreadPoolExecutor() as pool:
        list(pool.map(on_node, gpus.split(",")))


def passes_the_gate(builder, pack, command, ranks):
    [start] = torchext(builder, "verify", pack, *command)["starts"]
    assert (start["details"], start["graph_hits"], start["run"]["requests"]) == ([], ranks, 50)


def answers_without_compiling(tmp_path, pack, *nodes, inputs=()):
    """Each of `nodes` is the arguments of a node with one GPU. The last takes the requests."""
    with ExitStack() as stack:
        runner, patience = ["--pack", pack, "--strict"], {"VLLM_ENGINE_READY_TIMEOUT_S": 999}
        servers = [
            stack.enter_context(serving(machine(tmp_path, [MI300X]), runner, [*each, *BUILT_WITH], patience))
            for each in nodes
        ]
        plan = functools.partial(traffic.for_the_gate, [], seed=304, inputs=inputs)
        answers = traffic.exchange(servers[-1].port, plan) if servers[-1].seconds else []
        codes = [response.status_code for _, response in answers]
    assert codes == [200] * 50, [server.log for server in servers]
    for stats in (server.stats for server in servers):
        assert (stats["details"], stats["builds"], stats["graph_hits"]) == ([], 0, 1)


def test_requests_bring_adapters_and_images(builder, build, tmp_path):
    from support.servers import models

    flags = (*SMALL, "--enable-lora", "--max-loras", 2, "--limit-mm-per-prompt.video", 0)
    pack, command, built = build("seeing", "mi300x", *flags)
    assert built["runs"][0]["ending"].endswith("adapter, images")
    assert {"_lora_expand_kernel", "_bilinear_pos_embed_kernel"} <= {
        each["name"] for each in built["kernels"]
    }
    passes_the_gate(builder, pack, command, 1)

    weights = model("seeing", tmp_path / "model", weights=True)
    arguments = [weights, *flags, "--lora-modules", f"mine={models.save_adapter(weights, tmp_path / 'lora')}"]
    answers_without_compiling(tmp_path, pack, arguments, inputs=[{"adapter": "mine"}, {"images": 2}])


@pytest.mark.parametrize(
    ("kind", "shared", "second"),
    [
        ("llama", "--tensor-parallel-size 2 --nnodes 2 --master-port {}", "--node-rank 1"),
        (
            "experts",
            "--data-parallel-size 2 --data-parallel-size-local 1 --enable-expert-parallel"
            " --data-parallel-address 127.0.0.1 --data-parallel-rpc-port {}",
            "--data-parallel-start-rank 1",
        ),
    ],
)
def test_one_nodes_command_builds_for_all_nodes(builder, build, tmp_path, kind, shared, second):
    with socket.create_server(("127.0.0.1", 0)) as free:
        head = (*SMALL, *shared.format(free.getsockname()[1]).split())
    other = (*head, *second.split(), "--headless")
    pack, command, built = build(kind, "mi300x", *other)
    assert (built["graphs"], built["runs"][0]["world_size"]) == (2, 2)
    passes_the_gate(builder, pack, command, 2)

    weights = model(kind, tmp_path / "model", weights=True)
    answers_without_compiling(tmp_path, pack, [weights, *other], [weights, *head, "--api-server-count", 1])


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        (
            ["--max-num-seqs", 100],
            {"VLLM_ROCM_FP8_PADDING": 0},
            ["VLLM_ROCM_FP8_PADDING is False here, and was True", "max_num_seqs is 100 here"],
        ),
        ([], {"EPSILON_IN_THE_WEIGHTS": 0.5}, ["variance_epsilon is 0.5 here, and was 1e-06"]),
    ],
)
def test_a_real_difference_is_a_miss_that_names_it(build, tmp_path, arguments, variables, named):
    pack, _, _ = build("llama", "mi250,mi300x", *flags_for(1))
    arguments = [model("llama", tmp_path / "model", weights=True), *arguments, *BUILT_WITH]
    with serving(machine(tmp_path, [MI300X]), ["--pack", pack, "--strict"], arguments, variables) as server:
        assert server.seconds is None
    (miss,) = server.stats["details"]
    assert all(words in miss["detail"] for words in named), miss
