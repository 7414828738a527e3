"""Real AITER and FlyDSL, from a real hipcc to stand-in nodes that have no compiler.

Put them on PYTHONPATH. $TORCHEXT_TEST_HIPCC must also have the headers of rocPRIM, hipCUB, Thrust, hipRAND,
and Composable Kernel's module needs `ATen/hip`, which only a ROCm build of torch has whole.
"""

import json
import sys
from importlib.util import find_spec

import pytest

from support import tools
from support.fake_hip import MI300X, MI355X
from support.node import RocmNode
from support.node.compilers import with_hipcc, without_compilers
from torchext.bundle import CodeObject

COMMANDS = tools.TESTS / "support/commands"


def started_on_both(directory, *job):
    pack, job = directory / "job.pack", ["--", sys.executable, *job]
    builder = with_hipcc(RocmNode(directory, []))
    builder.torchext("build", "--arch=mi300x,mi355x", "-o", pack, *job, timeout=7200)
    builder.torchext("verify", pack, *job)
    for gpu in (MI300X, MI355X):
        node = without_compilers(RocmNode(directory, [gpu]))
        done = node.torchext("run", "--no-log", "--strict", "--pack", pack, *job)
        assert {CodeObject.parse(each.image).target[:6] for each in node.launches()} == {gpu.target_id[:6]}
        yield done, " ".join(each.kernel for each in node.launches())


@pytest.mark.skipif(not find_spec("aiter"), reason="needs AITER")
def test_aiters_libraries_are_launched_from_a_pack(tmp_path):
    for done, kernels in started_on_both(tmp_path, COMMANDS / "with_aiter.py"):
        assert (json.loads(done.stdout)["rows"], "modules: 6 hit, 0 missed" in done.stderr) == (32, True)
        assert all(name in kernels for name in ("topksoftmax", "unary_operator", "TopKRenorm", "MoeSorting"))


@pytest.mark.skipif(not find_spec("flydsl"), reason="needs FlyDSL")
def test_a_kernel_of_flydsls_is_launched_from_a_pack(tmp_path):
    for done, kernels in started_on_both(tmp_path, COMMANDS / "with_flydsl.py", 64):
        assert ("modules: 1 hit, 0 missed" in done.stderr, "idle" in kernels) == (True, True)
