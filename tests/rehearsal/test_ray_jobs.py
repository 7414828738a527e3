"""A Ray cluster that a command starts has the virtual GPUs. tests/extended has a job of Ray Train."""

import subprocess
import sys

import pytest

from support.offline import offline
from torchext import prebuild
from torchext.errors import BuildError, UnsupportedError

pytest.importorskip("ray")

JOB = """
import os, unittest.mock, ray
from ray._common.usage import usage_lib

with unittest.mock.patch.object(usage_lib, "requests") as requests:
    usage_lib.get_cloud_from_metadata_requests()
    report = usage_lib.generate_disabled_report_data()
    usage_lib.UsageReportClient().report_usage_data("http://127.0.0.1:1/", report)
print("requests:", requests.mock_calls)

@ray.remote(num_gpus=2, num_cpus=0, accelerator_type="AMD-Instinct-MI300X-OAM")
def visible():
    return [os.environ[f"{name}_VISIBLE_DEVICES"] for name in ("HIP", "ROCR")]

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
print("node:", ray.util.get_node_ip_address(), ray.cluster_resources()["GPU"], ray.get(visible.remote()))
print("clusters:", len(ray._private.services.find_gcs_addresses()))
ray.util.placement_group([{"GPU": 1}] * 4)
"""


@pytest.fixture
def another_cluster():
    """To Ray, which goes by the words of each process."""
    words = ["raylet", "-c", "read line", "--gcs-address=127.0.0.1:1"]
    with subprocess.Popen(words, executable="sh", stdin=subprocess.PIPE):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("another_cluster")
def test_ray_counts_the_virtual_gpus_and_a_job_that_wants_more_is_told_so(tmp_path, monkeypatch):
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    job, log = [sys.executable, "-c", JOB], tmp_path / "log"
    with pytest.raises(UnsupportedError, match=r"asks Ray for 4 GPUs, and its virtual node has 2\n.*--gpus"):
        prebuild(job, "mi300x", log=log, gpus=2)
    with pytest.raises(
        BuildError, match="compiled nothing on the virtual mi300x: the command ended"
    ) as raised:
        prebuild(job, "mi300x", log=log)
    assert {"requests: []", "clusters: 1", "node: 127.0.0.1 8.0 ['0,1', '']"} <= set(raised.value.evidence)
    assert all("nothing listens" in line for line in raised.value.evidence if line.startswith("refused"))
