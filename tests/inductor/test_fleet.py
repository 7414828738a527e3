import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config

from torchext import settings
from torchext.inductor.fleet import fleet, other_gpus
from torchext.targets import PROFILES


def names(*archs):
    return [profile.name for profile in fleet(*archs)]


@pytest.fixture
def rocm_build(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr("torchext.inductor.fleet.is_rocm_torch", lambda: True)
    monkeypatch.setattr(
        torch._C, "_cuda_getArchFlags", lambda: "gfx90a:xnack- gfx1100 gfx950 gfx1151", raising=False
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_each_source_yields_to_the_one_before_it(monkeypatch, request):
    assert names() == ["mi250", "mi300x"]
    request.getfixturevalue("rocm_build")
    assert names() == ["mi250", "mi355x"]
    with config.patch({"rocm.arch": ["gfx908"]}):
        assert names() == ["mi100"]
        monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
        assert names() == ["mi300x"]
        monkeypatch.setenv(settings.ARCHS, "mi300a")
        assert names() == ["mi300a"]
        assert names("mi250x") == ["mi250x"]


def test_gpus_of_the_node_are_added_with_their_exact_properties(rocm_build, monkeypatch):
    gpus = [
        ("gfx942:sramecc+:xnack-", 304, 65536),
        ("gfx942:sramecc+:xnack+", 38, 131072),
        ("gfx1036", 1, 65536),
    ]
    devices = [
        SimpleNamespace(
            name="", gcnArchName=name, multi_processor_count=units, regs_per_multiprocessor=registers
        )
        for name, units, registers in gpus
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    named, whole, partition = fleet("mi250")
    assert (named, whole) == (PROFILES["mi250"], PROFILES["mi300x"])
    assert (partition.name, partition.registers) == ("mi300x-cpx", 131072)

    devices[0].max_threads_per_multi_processor = 2560  # not what its name leads one to expect
    assert other_gpus("mi300x,mi250") == [PROFILES["mi250"]]
    del devices[0]
    assert other_gpus("gfx942,gfx950") == [PROFILES["mi355x"]]
    assert other_gpus("mi300x") == [PROFILES["mi300x"]]


def test_build_machine_chooses_its_fleet_without_importing_torch():
    code = "import sys; from torchext.inductor.fleet import fleet; fleet('mi250')"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
