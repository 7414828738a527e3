"""The gate and a strict node agree on compiles that no graph's look-up shows, and each cure works."""

import json
import re
import sys
from importlib.metadata import version

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode

pytestmark = pytest.mark.slow
JOB = [sys.executable, tools.TESTS / "support/commands/unplanned.py"]
EAGER = (
    ["outer_product", "block_sparse"] if tuple(map(int, version("torch").split(".")[:2])) >= (2, 14) else []
)


def torchext(directory, gpus, *arguments):
    node = RocmNode(directory, gpus)
    env = {"TORCHEXT_CODEGEN": "triton", "XDG_STATE_HOME": node.directory / "state"}
    return node, node.torchext(*arguments, env=env, check=False)


def test_a_strict_node_searches_among_the_packs_configs_and_any_other_goes_on(tmp_path):
    pack, job = tmp_path / "job.pack", [*JOB, "descent", *(["combined"] if EAGER else [])]
    _, built = torchext(tmp_path, [], "build", "--json", "--arch=mi300x", "-o", pack, "--", *job)
    report = json.loads(built.stdout)
    assert "the search for the fastest config of triton_poi_fused_div_0" in report["untimed"]
    node = RocmNode(tmp_path, [MI300X])

    def blocks(*flags):
        """Of the last launch of that kernel. Each run has the caches that the one before it left."""
        env = {"TORCHEXT_CODEGEN": "triton"}
        said = node.torchext("run", "--no-log", "--pack", pack, *flags, "--", *job, env=env).stderr
        *_, last = (each for each in node.launches() if each.kernel == "triton_poi_fused_div_0")
        return last.grid[0], "found by timing" in said

    (some, has_missed), most = blocks("--strict"), 1 << 14
    assert (some < most, has_missed) == (True, False)
    assert blocks() == (most, True)
    blocks("--tune")
    node = RocmNode(tmp_path, [MI300X])
    assert blocks("--strict") == (most, False)


def test_the_gate_fails_each_and_a_strict_node_has_the_eager_kernels(tmp_path):
    pack, job = tmp_path / "job.pack", [*JOB, *EAGER, "halved"]
    torchext(tmp_path, [], "build", "--arch=mi300x", "-o", pack, "--", *job)

    more = ["compilers", *(["foreign_override", "steered_by_an_outer_product"] if EAGER else [])]
    _, gated = torchext(tmp_path, [], "verify", "--json", pack, "--", *job, *more)
    [start] = json.loads(gated.stdout)["starts"]
    assert (gated.returncode, start["graph_misses"]) == (1, {"compiled on the node": 3})
    assert {*re.findall(r"it compiles (\S+);", gated.stdout)} == {"direct.c", "hidden.c", "absent.hip"}
    eager = {"compiled on the node": 1, "other specialisation": 1} if EAGER else {}
    assert start["misses"] == eager

    node, started = torchext(tmp_path, [MI300X], "run", "--no-log", "--pack", pack, "--strict", "--", *job)
    assert started.returncode == 0, started.stderr
    eager = {each.kernel for each in node.launches() if not each.kernel.startswith("triton_")}
    assert eager >= ({"_bmm_outer_product_kernel", "_bsr_strided_addmm_kernel"} if EAGER else set())
