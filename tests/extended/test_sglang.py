"""Unmodified `sglang serve` is built with no GPU, and gated: scripts/servers."""

import json
from importlib.util import find_spec

import pytest

from support.servers import machine

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")


def test_most_kernels_hit_and_the_gate_names_its_hip_modules(tmp_path):
    from support.servers import models

    builder, pack = machine(tmp_path, []), tmp_path / "model.pack"
    command = ["--json", "--", "sglang", "serve", "--model-path", models.save("llama", tmp_path / "model")]
    command += ["--attention-backend", "triton", "--mem-fraction-static", 0.05, "--max-running-requests", 256]
    command += ["--cuda-graph-max-bs-decode", 32]
    how = {"env": {"TORCHEXT_CODEGEN": "triton"}, "timeout": 3600}
    built = json.loads(builder.torchext("build", "--arch", "mi300x", "-o", pack, *command, **how).stdout)
    assert built["runs"][0]["requests"] > 200

    [start] = json.loads(builder.torchext("verify", pack, *command, **how, check=False).stdout)["starts"]
    assert start["graph_hits"] and start["hits"] > 4 * sum(start["misses"].values()), start
    assert start["misses"]["compiled on the node"] == 2
