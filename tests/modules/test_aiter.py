"""A small library with AITER's names. `tests/extended/test_aiter.py` has the real one."""

import json
import shutil
import subprocess
import sys

import pytest

from support import tools
from support.fake_hip import MI300X
from support.node import RocmNode
from support.node.compilers import without_compilers

pytestmark = pytest.mark.slow
PROGRAM = """
import torch, triton, aiter
from aiter.jit.core import norm
from csrc.cpp_itfs.utils import doubled
print("rows", len(norm(torch.empty(doubled(aiter.padded(17)), device="cuda"))))
"""


def test_the_hosts_answers_choose_the_modules_and_an_images_own_are_still_used(tmp_path):
    pack, job = tmp_path / "job.pack", ["--", sys.executable, "-c", PROGRAM]

    def machine(name, gpus):
        image = shutil.copytree(tools.TESTS / "support/servers/small", tmp_path / name)
        node = RocmNode(tmp_path, gpus, first=image)
        node.environ["HOME"] = node.directory
        return image, without_compilers(node) if gpus else node

    _, builder = machine("built", [])
    assert (
        json.loads(builder.torchext("build", "--json", "--arch=mi300x", "-o", pack, *job).stdout)["modules"]
        == 3
    )

    image, node = machine("elsewhere", [MI300X])
    strictly = ["run", "--no-log", "--strict", "--pack", pack, *job]
    done = node.torchext(*strictly)
    assert (done.stdout, "modules: 3 hit, 0 missed" in done.stderr) == ("rows 64\n", True)
    assert not [*image.rglob("*.so")]
    assert "$AITER_STEP is new" in node.torchext(*strictly, env={"AITER_STEP": 64}, check=False).stderr

    prebuild = ["cc", "-shared", "-DSTEP=16", image / "csrc/padded.c", "-o", image / "aiter/jit/padded.so"]
    subprocess.run(prebuild, check=True)
    assert "modules: 2 hit, 0 missed" in node.torchext(*strictly).stderr
