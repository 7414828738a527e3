"""An MI325X has an MI300X's code, under another name."""

import sys

import pytest

from support import tools

pytestmark = pytest.mark.slow
PROGRAM = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)

print("started")
fill[(1,)](x := torch.empty(256, device="cuda"), BLOCK={block})
{more}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TORCHEXT_CODEGEN", "triton")

    def command(block, more=""):
        (tmp_path / "job.py").write_text(PROGRAM.format(block=block, more=more))
        return ["--log", "log", "--", sys.executable, "job.py"]

    return command


def test_a_job_that_chooses_by_the_name_is_built_and_gated_for_both(command):
    job = command('128 if "MI325X" in torch.cuda.get_device_name() else 64')
    built = tools.document("build", "--arch", "mi300x,mi325x", "-o", "job.pack", *job)
    assert [list(kernel["slices"]) for kernel in built["kernels"]] == [["gfx942"]] * 2
    starts = tools.document("verify", "job.pack", *job)["starts"]
    assert [(each["profile"], each["hits"]) for each in starts] == [("mi300x", 1), ("mi325x", 1)]


def test_a_job_that_never_asks_runs_once_for_both(command, tmp_path):
    job = command(64, "torch.compile(lambda x: x.view(16, 16).softmax(0) @ x.view(16, 16))(x)")
    built = tools.document("build", "--arch", "mi300x,mi325x", "-o", "job.pack", *job)
    assert (tmp_path / "log").read_text().count("started") == 1
    assert [(run["profile"], run["memory"] >> 30) for run in built["runs"]] == [
        ("mi300x", 192),
        ("mi325x", 256),
    ]
    assert tools.document("verify", "job.pack")["profiles"] == ["mi300x", "mi325x"]
