"""It needs what tests/extended/test_aiter.py does."""

import json
import os
import sys
from importlib.util import find_spec

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from support.node.compilers import with_hipcc, without_compilers

JOB = [sys.executable, tools.TESTS / "support/commands/with_aiter.py"]


@pytest.mark.skipif(not find_spec("aiter"), reason="needs AITER")
def test_aiters_libraries_until_ready(race, results, tmp_path):
    pack, warm = tmp_path / "job.pack", with_hipcc(RocmNode(tmp_path, [MI300X]))
    with_hipcc(RocmNode(tmp_path, [])).torchext(
        "build", "--arch=mi300x", "-o", pack, "--", *JOB, timeout=7200
    )

    def start(node, **env):
        own = {"FAKE_HIP_LOG": "", "GPU_ARCHS": "gfx942", "AITER_JIT_DIR": node.directory / "aiter"}
        return json.loads(node.run(JOB, env=own | env, timeout=7200).stdout.splitlines()[-1])

    def from_the_pack():
        node = without_compilers(RocmNode(tmp_path, [MI300X]))
        return start(node, TORCHEXT_ENABLE=1, TORCHEXT_PACKS=pack, TORCHEXT_STRICT=1)

    before, cold, after = os.times(), start(warm), os.times()
    samples = race({"pack": from_the_pack, "warm": lambda: start(warm)})
    results.compare("AITER's libraries until ready", "its own warm folder", *samples.values(), 1 / 1.2)
    busy = sum(after[2:4]) - sum(before[2:4])
    results.note("AITER's libraries, cold and once", Seconds=cold["seconds"], CPU_seconds=busy)
