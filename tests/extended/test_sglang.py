"""Unmodified `sglang serve` is built with no GPU, gated and started on the stand-in node: scripts/servers."""

import functools
import json
from importlib.util import find_spec

import pytest

from support.fake_hip import MI300X
from support.node.compilers import with_hipcc
from support.servers import as_for_sglang, machine, serving
from torchext.libraries import traffic

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")
FLAGS = ["--attention-backend", "triton", "--mem-fraction-static", 0.05, "--max-running-requests", 256]
FLAGS += ["--cuda-graph-max-bs-decode", 4]


def test_a_server_starts_and_answers_on_a_node_with_no_compiler(tmp_path):
    from support.servers import models

    builder, pack = machine(tmp_path, [], with_hipcc), tmp_path / "model.pack"
    command = [
        "--json",
        "--",
        "sglang",
        "serve",
        "--model-path",
        models.save("llama", tmp_path / "bare"),
        *FLAGS,
    ]
    how = {"env": {"TORCHEXT_CODEGEN": "triton"}, "timeout": 3600}
    built = json.loads(builder.torchext("build", "--arch", "mi300x", "-o", pack, *command, **how).stdout)
    assert built["runs"][0]["requests"] > 200
    # Two of the sampler's functions, one of them in two types: for one row, and for more in either order.
    assert built["graphs"] == 8

    [start] = json.loads(builder.torchext("verify", pack, *command, **how).stdout)["starts"]
    assert (start["details"], start["module_hits"], start["run"]["requests"]) == ([], 2, 50)

    node = machine(tmp_path, [MI300X._replace(target_id="gfx942:sramecc+:xnack+")], as_for_sglang)
    weights = models.save("llama", tmp_path / "with weights", weights=True)
    arguments = ["--model-path", weights, *FLAGS, "--max-total-tokens", 20001]
    plan = functools.partial(traffic.for_the_gate, [{"echo": True, "logprobs": 3}], seed=304)
    with serving(node, ["--pack", pack, "--strict"], arguments, program="sglang") as server:
        answers = traffic.exchange(server.port, plan) if server.seconds else []
        codes = [response.status_code for _, response in answers]
    assert codes == [200] * 50, server.log
    assert (server.stats["details"], server.stats["builds"], server.stats["module_hits"]) == ([], 0, 2)
    assert server.stats["graph_hits"] > 1


def test_a_module_that_the_image_has_built_is_still_used(tmp_path):
    node = machine(tmp_path, [MI300X], with_hipcc)
    program = """
        import sglang, torch, torchext
        from sglang.kernels.ops.attention.clamp_position import _jit_clamp_position_module

        _jit_clamp_position_module(torch.int64)
        print(torchext.stats().module_hits, len(torchext.stats().details))
    """
    node.run(program)
    strictly = {"TORCHEXT_ENABLE": 1, "TORCHEXT_STRICT": 1}
    assert node.run(program, env=strictly).stdout.split()[-2:] == ["0", "0"]
    without = node.run(program, env={**strictly, "SGLANG_JIT_CACHE_DIR": tmp_path / "empty"}, check=False)
    assert "SGLang would have to build sgl_kernel_jit_clamp_position" in without.stderr
