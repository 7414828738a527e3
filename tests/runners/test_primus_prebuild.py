"""Primus's own command goes to `build` or `verify`, as one machine that stands for all the job's nodes."""

import pytest

from support.launching import node
from torchext import UsageError, runners


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "name: demo\nframework: torchtitan\nmodel: llama3.1_8B\nmock_data: true\nlauncher: slurm\nnodes: 4\n"
    )
    return path


@pytest.mark.parametrize(("option", "action"), [("prebuild", "build -o"), ("verify", "verify")])
def test_it_runs_directly_with_the_jobs_nodes_and_no_hook(job, option, action):
    plan = runners.plan("primus", job=job, system=node("mi300x"), steps=3, **{option: "/packs/job.pack"})
    line = " ".join(plan.command[1:])
    assert line.startswith(
        f"-m torchext {action} /packs/job.pack --arch mi300x --steps 3 -- primus-cli direct "
    )
    assert {"NNODES=4", "NODE_RANK=0", "GPUS_PER_NODE=8"} <= set(plan.command)
    assert ("TORCHEXT_ENABLE" in line, "_TORCHEXT_JOURNAL" in line) == (False, False)


def test_it_needs_a_gpus_name(job):
    with pytest.raises(UsageError, match="add --arch"):
        runners.plan("primus", job=job, system=node(), prebuild="job.pack")
