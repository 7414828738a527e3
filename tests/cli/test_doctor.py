import json
import sys

import pytest

from support import tasks, tools
from support.fake_hip import MI250, MI300X, MIXED, FakeNode, Gpu
from torchext.doctor.results import CheckResult
from torchext.doctor.selftest import check_devices
from torchext.loader.hip import Device
from torchext.targets import PROFILES, parse_archs, write_profile
from torchext.targets.installed import local_software

WITHOUT_TORCH = "from torchext.cli import doctor, main; doctor.find_lacking = dict; exit(main.main())"
NO_HIP = {"TORCHEXT_HIP_LIBRARY": "/absent/libamdhip64.so"}


def doctor(node, *arguments, **env):
    # With no clang to probe, a run takes a fraction of a second.
    env = {"TORCHEXT_CLANG": "/absent/clang", "TORCHEXT_CODEGEN": "triton", **env}
    return node.run([sys.executable, "-c", WITHOUT_TORCH, "doctor", *arguments], env=env, check=False)


def test_each_gpu_is_listed_with_its_profile(tmp_path):
    done = doctor(FakeNode(tmp_path), "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["builds"]["triton"]) == (0, True, local_software().triton)
    assert [gpu["target_id"] for gpu in report["hip"]["gpus"]] == [gpu.target_id for gpu in MIXED]
    names = ["mi250", "mi250x", "mi300x", "mi300a", "mi355x", "mi100", "rx7900xtx", "mi300x"]
    assert [gpu["profile"]["name"] for gpu in report["hip"]["gpus"]] == names
    assert any("different profiles" in note for note in report["notes"])


def test_what_torch_and_triton_lack_is_listed_by_feature(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['torch._inductor.rocm_multiarch_utils'] = None"
    )
    lacking = tools.document("doctor", env={"PYTHONPATH": str(tmp_path)})["lacking"]
    assert lacking.keys() == {"aoti_bundles"}
    assert "torch._inductor.rocm_multiarch_utils cannot be imported" in lacking["aoti_bundles"]


def test_a_build_machine_without_hip_is_healthy(tmp_path):
    done = doctor(FakeNode(tmp_path), **NO_HIP)
    assert done.returncode == 0
    assert "no AMD GPU; building needs none" in done.stdout
    assert "/absent/clang: rejected" in done.stdout


def test_each_setting_is_shown_with_its_origin_and_without_credentials(tmp_path):
    env = {
        "PYTORCH_ROCM_ARCH": "gfx950;gfx1102",
        "TORCHEXT_PACKS": "https://me:secret@packs.invalid/a.pack?sig=secret",
    }
    done = doctor(FakeNode(tmp_path), "--json", **NO_HIP, **env)
    settings = json.loads(done.stdout)["settings"]
    shown = {name: (item["value"], item["origin"]) for name, item in settings.items()}
    assert shown["TORCHEXT_ARCHS"] == ("mi355x", "PYTORCH_ROCM_ARCH")
    assert shown["TORCHEXT_STRICT"] == ("off", "default")
    assert shown["TORCHEXT_CODEGEN"] == ("triton", "environment")
    assert "secret" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("env", "status", "words"),
    [
        ({"TORCHEXT_ARCHS": "gfx924"}, 2, "did you mean gfx942?"),
        ({"TORCHEXT_STRICT": "maybe"}, 2, "neither on nor off"),
        ({"TORCHEXT_CODEGEN": "gcc"}, 2, "unknown code generator"),
        ({"TORCHEXT_CODEGEN": "clang"}, 3, "no working clang"),
    ],
)
def test_a_fault_is_part_of_the_report_and_sets_the_exit_code(tmp_path, env, status, words):
    done = doctor(FakeNode(tmp_path, [MI250]), **env)
    assert done.returncode == status
    assert words in done.stdout and "gfx90a:sramecc+:xnack-" in done.stdout


def test_an_override_of_the_target_is_pointed_out(tmp_path):
    report = doctor(FakeNode(tmp_path, [Gpu("gfx1101", 30)]), HSA_OVERRIDE_GFX_VERSION="11.0.0").stdout
    assert "gfx1100-30cu" in report
    assert "note: HSA_OVERRIDE_GFX_VERSION=11.0.0 changes the target that HIP reports" in report


@pytest.mark.parametrize("gpu", [Gpu("gfx942", 20, 65536), Gpu("gfx1030", 40)])
def test_the_written_profile_is_the_nodes_exact_one_with_its_builds(tmp_path, gpu):
    assert doctor(FakeNode(tmp_path, [gpu] * 8), "--write-profile", tmp_path / "node.json").returncode == 0
    [profile] = parse_archs(str(tmp_path / "node.json"))
    assert (profile.target, profile.compute_units, profile.registers) == gpu
    assert profile.software == local_software()


def test_a_profile_replaces_only_a_profile_and_says_so(tmp_path):
    node, path = FakeNode(tmp_path, [Gpu("gfx1030", 40)]), tmp_path / "node.json"
    path.write_text("{}")
    assert (doctor(node, "--write-profile", path).returncode, path.read_text()) == (2, "{}")
    write_profile(*parse_archs("mi250"), path)
    assert "held another profile, of mi250" in doctor(node, "--write-profile", path).stderr


@pytest.mark.parametrize(
    ("gpus", "status", "words"),
    [
        ([], 3, "no AMD GPU to take a profile from"),
        (MIXED, 2, "HIP_VISIBLE_DEVICES"),
    ],
)
def test_no_profile_is_written_unless_it_is_the_whole_nodes(tmp_path, gpus, status, words):
    done = doctor(FakeNode(tmp_path, gpus), "--write-profile", tmp_path / "node.json")
    assert (done.returncode, (tmp_path / "node.json").exists()) == (status, False)
    assert words in done.stderr


@pytest.mark.parametrize("env", [{}, NO_HIP], ids=["no device", "no HIP"])
def test_the_self_test_without_a_gpu_says_so_and_exits_3(tmp_path, env):
    done = doctor(FakeNode(tmp_path, []), "--run", "--json", **env)
    assert (done.returncode, json.loads(done.stdout)["error"]["message"]) == (
        3,
        "there is no AMD GPU to test",
    )


def test_the_self_test_fails_on_a_gpu_that_computes_nothing(tmp_path):
    node = FakeNode(tmp_path, [Gpu("gfx1036", 1), MI300X])
    done = doctor(node, "--run", "--json", TORCHEXT_CACHE_DIR=tmp_path / "users")
    unknown, tested = (gpu["checks"] for gpu in json.loads(done.stdout)["self_test"])
    assert (done.returncode, [check["status"] for check in unknown]) == (1, ["skipped"])
    failed = [check for check in tested if check["status"] == "failed"]
    assert len(failed) == len(node.launches()) == 13
    assert all("Tensor-likes are not" in check["detail"] for check in failed)
    assert {launch.device for launch in node.launches()} == {1}
    assert not (tmp_path / "users").exists()


def test_a_gpu_fault_is_reported_with_the_check_that_met_it():
    [[passed, failed]] = check_devices([Device(0, "", "gfx942", 0, PROFILES["mi300x"])], tasks.meet_a_fault)
    assert passed == CheckResult("add", "passed")
    assert failed == CheckResult(
        "matmul", "failed", "the process was killed by signal 9 (Killed)\nMemory access fault"
    )


@pytest.mark.hip_device
def test_the_self_test_passes_on_this_node(capfd):
    from torchext.cli.main import main

    assert main(["doctor", "--run"]) == 0, capfd.readouterr().out
