"""The gate and a strict node agree on compiles that no graph's look-up shows, and each cure works."""

import json
import re
import shlex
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


def test_the_gate_fails_each_and_passes_once_their_hints_are_followed(tmp_path):
    pack, job = tmp_path / "job.pack", [*JOB, *EAGER, "descent"]
    _, built = torchext(tmp_path, [], "build", "--json", "--arch=mi300x", "-o", pack, "--", *job)
    assert any(each.startswith("coordinate descent for") for each in json.loads(built.stdout)["untimed"])

    more = ["compilers", *(["foreign_override", "steered_by_an_outer_product"] if EAGER else [])]
    _, gated = torchext(tmp_path, [], "verify", "--json", pack, "--", *job, *more)
    [start] = json.loads(gated.stdout)["starts"]
    assert (gated.returncode, start["graph_misses"]) == (1, {"compiled on the node": 3})
    assert {*re.findall(r"it compiles (\S+);", gated.stdout)} == {"direct.c", "hidden.c", "absent.hip"}
    eager = {"compiled on the node": 1, "other specialisation": 1} if EAGER else {}
    assert start["misses"] == {"found by timing": 1, **eager}

    _, refused = torchext(tmp_path, [MI300X], "run", "--no-log", "--pack", pack, "--strict", "--", *job)
    assert "StrictMiss" in refused.stderr
    [hint] = {*re.findall(r"hint: .*: torchext (.*) -- COMMAND", refused.stderr)}
    words = [pack if word == "PACK" else word for word in shlex.split(hint)]
    assert torchext(tmp_path, [MI300X], *words, "--", *job)[1].returncode == 0

    assert torchext(tmp_path, [], "verify", pack, "--", *job)[1].returncode == 0
    node, started = torchext(tmp_path, [MI300X], "run", "--no-log", "--pack", pack, "--strict", "--", *job)
    assert started.returncode == 0, started.stderr
    eager = {each.kernel for each in node.launches() if not each.kernel.startswith("triton_")}
    assert eager >= ({"_bmm_outer_product_kernel", "_bsr_strided_addmm_kernel"} if EAGER else set())
