import os
import subprocess
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import pytest

from support.launching import document, node, torchext, write_program
from torchext.errors import UnsupportedError
from torchext.runners import Request
from torchext.runners.neuron.host import Host, detect_host
from torchext.runners.neuron.pjrt import api_version
from torchext.runners.neuron.runner import Neuron, NeuronFacts

TRAINIUM = Host(
    "Linux x86_64", True, (2, 3), "/bin/neuronx-cc", Path("/p.so"), "0.54", None, Path("/c/torchext")
)
ROUNDING = "NEURON_RT_STOCHASTIC_ROUNDING_EN"


def build_plugin(path, *defines):
    source = Path(__file__).with_name("pjrt_plugin.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, *(f"-D{d}" for d in defines)], check=True)
    return path


def plan_for(host=TRAINIUM, rounding=False, **environ):
    request = Request(("python",), options={"stochastic_rounding": rounding})
    return Neuron().plan(request, node(**environ), NeuronFacts(host, program_exists=True))


def test_a_real_plugin_loads_and_reports_its_version():
    installed = next(distributions(name="xla-cpu-pjrt"), None)
    if installed is None:
        pytest.skip("needs xla-cpu-pjrt")
    plugin = installed.locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
    header = plugin.with_name("include").joinpath("pjrt_c_api.h").read_text()
    major, minor = api_version(plugin, os.environ).split(".")
    assert f"#define PJRT_API_MAJOR {major}\n" in header
    assert f"#define PJRT_API_MINOR {minor}\n" in header


@pytest.mark.parametrize(
    ("define", "reason"),
    [
        ("GetPjrtApi=Other", "it does not export GetPjrtApi"),
        ("TABLE=NULL", "its GetPjrtApi returned null"),
        ("MAJOR=1", "its API version is 1.54, and only 0.x is known"),
        ("SIZE=16", "its API table has 16 bytes and ends before the version"),
        ("SIZE=64", "its API table has 64 bytes and ends before PJRT_Plugin_Initialize"),
        ('INITIALIZE=return "no driver, and more"', "it failed to initialise: no driver"),
        ("INITIALIZE=raise(SIGSEGV)", "loading it was killed by signal 11 (Segmentation fault)"),
        ("INITIALIZE=_exit(0)", "loading it exited with status 0"),
    ],
)
def test_a_faulty_plugin_is_refused_by_name(tmp_path, define, reason):
    plugin = build_plugin(tmp_path / "faulty.so", define)
    with pytest.raises(UnsupportedError) as raised:
        api_version(plugin, os.environ)
    assert raised.value.message == f"{plugin} is not a usable PJRT plugin: {reason}"


def test_a_plugin_that_hangs_is_given_up(tmp_path):
    with pytest.raises(UnsupportedError, match=r"did not finish in 0\.5 s"):
        api_version(build_plugin(tmp_path / "slow.so", "INITIALIZE=pause()"), os.environ, seconds=0.5)


def test_a_file_that_is_no_library_is_refused():
    with pytest.raises(UnsupportedError, match=r"test_neuron\.py.*cannot be loaded.*ELF"):
        api_version(Path(__file__), os.environ)


def test_the_host_is_detected(tmp_path):
    vendor = tmp_path / "sys/devices/virtual/dmi/id/sys_vendor"
    vendor.parent.mkdir(parents=True)
    vendor.write_text("Amazon EC2\n")
    (tmp_path / "dev").mkdir()
    for name in ("neuron10", "neuron2", "neuronctl"):
        (tmp_path / "dev" / name).touch()
    compiler = write_program(tmp_path / "bin/neuronx-cc", "")
    plugin = build_plugin(tmp_path / "libpjrt_neuron.so")
    host = detect_host(node(PATH=str(compiler.parent), LD_LIBRARY_PATH=str(tmp_path)), tmp_path)
    assert (host.ec2, host.devices, host.compiler) == (True, (2, 10), str(compiler))
    assert (host.plugin, host.api_version) == (plugin, "0.54")


@pytest.mark.parametrize(
    ("theirs", "merged"),
    [
        ("", "--model-type=transformer --auto-cast=none --enable-fast-loading-neuron-binaries"),
        (
            "--model-type generic -O1 --opts='a  b'",
            "--auto-cast=none --enable-fast-loading-neuron-binaries --model-type generic -O1 --opts='a  b'",
        ),
        (
            "--auto-cast-type=bf16 --enable-fast-loading-neuron-binaries",
            "--model-type=transformer --auto-cast-type=bf16 --enable-fast-loading-neuron-binaries",
        ),
    ],
)
def test_compiler_flags_are_merged_and_the_users_win(theirs, merged):
    assert plan_for(NEURON_CC_FLAGS=theirs).environ["NEURON_CC_FLAGS"] == merged


def test_the_cache_is_beside_ours_unless_the_user_has_one():
    name = "NEURON_COMPILE_CACHE_URL"
    assert plan_for().environ[name] == "/c/torchext-neuron"
    assert plan_for(**{name: "s3://mine"}).environ[name] == "s3://mine"
    assert name not in plan_for(NEURON_CC_FLAGS="--cache_dir=/mine").environ


def test_stochastic_rounding_is_shown_and_only_on_when_asked():
    assert ROUNDING not in plan_for().environ
    assert f"{ROUNDING} is left unset\n    stochastic rounding changes results" in str(plan_for())
    assert plan_for(rounding=True).environ[ROUNDING] == "1"


def test_ec2_is_not_required_and_a_compiler_off_path_is_added():
    plan = plan_for(replace(TRAINIUM, ec2=False, compiler="/env/bin/neuronx-cc"), PATH="/usr/bin")
    assert (plan.lacking, plan.environ["PATH"]) == ([], "/usr/bin:/env/bin")


def test_everything_missing_is_listed():
    plan = plan_for(replace(TRAINIUM, devices=(), compiler=None, plugin=None))
    assert [lack.what for lack in plan.lacking] == ["a Neuron device", "the Neuron PJRT plugin", "neuronx-cc"]


def test_a_crashing_plugin_does_not_take_the_command_line_with_it(tmp_path):
    plugin = build_plugin(tmp_path / "crash.so", "INITIALIZE=raise(SIGABRT)")
    environ = {**os.environ, "NEURON_LIBRARY_PATH": str(plugin)}
    finished = torchext("run", "neuron", "--json", "--", "true", env=environ)
    assert finished.returncode == 3
    assert f"{plugin} is not a usable PJRT plugin: loading it was killed" in str(document(finished)["error"])
