"""torch's extensions and Inductor's C++, from a machine with a real hipcc to nodes with no compiler."""

import json
import re
import sys

import pytest

from support import tools
from support.fake_hip import MI250, MI300X
from support.node import RocmNode
from support.node.compilers import with_hipcc, without_compilers
from torchext.bundle import CodeObject

pytestmark = pytest.mark.slow
JOB = [sys.executable, tools.TESTS / "support/commands/extensions.py"]
ENV = {"TORCHEXT_CODEGEN": "triton"}


def test_an_extension_is_built_once_for_each_gpu_and_a_change_fails_the_gate_by_its_name(tmp_path):
    pack, builder = tmp_path / "job.pack", with_hipcc(RocmNode(tmp_path, []))
    build = ["build", "--json", "--arch=mi250,mi300x", "-o", pack, "--", *JOB, tmp_path / "built"]
    built = builder.torchext(*build, env=ENV)
    assert json.loads(built.stdout)["modules"] == 5
    assert "the module scale for gfx90a" in built.stderr

    for gpu in (MI250, MI300X):
        node, metrics = without_compilers(RocmNode(tmp_path, [gpu])), tmp_path / "job.prom"
        flags = ["--no-log", "--pack", pack, "--strict", "--metrics", metrics]
        said = node.torchext("run", *flags, "--", *JOB, node.directory / "sources").stderr
        assert "modules: 4 hit, 0 missed" in said
        assert 'torchext_hits_total{kind="module",run="job"} 4' in metrics.read_text()
        [launch] = [each for each in node.launches() if "scale" in each.kernel]
        assert gpu.target_id.startswith(CodeObject.parse(launch.image).target)

    for change, why in {
        "source": "other source (scale.hip differs)",
        "header": "other source (offset.h differs)",
        "flag": "other option (extra_cuda_cflags: -DMORE=1 only here, -DMORE=0 only there)",
    }.items():
        gated = builder.torchext(
            "verify", pack, "--arch=mi300x", "--", *JOB, tmp_path / change, change, check=False
        )
        [missed] = [line for line in gated.stdout.splitlines() if ": missed " in line]
        assert (gated.returncode, missed) == (1, f"mi300x: missed module scale: {why}")

    again = builder.torchext(*build[:2], "--arch=mi300x", "--", *JOB, tmp_path / "moved", env=ENV)
    assert (json.loads(again.stdout)["modules"], "the module" in again.stderr) == (4, False)


def test_a_running_compiler_is_work_and_gets_its_share_of_the_jobs_and_its_error_is_shown(tmp_path):
    (slow := tmp_path / "c++").write_text(
        '#!/bin/sh\ncase "$*" in *=second*) sleep 4;; esac\nexec c++ "-DJOBS=$MAX_JOBS" "$@"\n'
    )
    slow.chmod(0o755)
    program = r"""
from torch.utils.cpp_extension import load_inline
for name, source in {"first": "", "second": "static_assert(JOBS != 3, \"three jobs\");"}.items():
    load_inline(name, f"#include <stdint.h>\n{source}", is_python_module=False, no_implicit_headers=True)
"""
    build = ["build", "--arch=mi300x", "-j3", "--idle=3", "--", sys.executable, "-c", program]
    failed = with_hipcc(RocmNode(tmp_path, [])).torchext(*build, env={**ENV, "CXX": slow}, check=False)
    assert failed.returncode == 1
    assert re.search(r"the module second does not compile\s+\S+ error: .*three jobs", failed.stderr)
