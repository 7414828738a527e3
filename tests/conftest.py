import functools
import os

import pytest
from hypothesis import settings as hypothesis_settings

from support.tools import EXTENDED
from torchext import settings
from torchext.errors import TorchextError

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

collect_ignore = [] if EXTENDED else ["extended"]

# These choose the tools under test. Every other setting of the developer's is kept from the tests.
_KEPT = (settings.CLANG, settings.HIP_LIBRARY)

# With $CI set, a skip for any other cause is a failure.
_MAY_SKIP = {"needs an AMD GPU", "needs an NVIDIA GPU"}
# scripts/matrix tries other builds of torch, Triton and clang. CI runs these tests with its own.
_MAY_SKIP_IN_THE_MATRIX = {
    "needs a CUDA build of torch",
    "needs the builds that the released packs were made with",
    "this torch has no stored graphs",
    "this Python was built without pidfd_open",
    "this Triton's aggregates do not list their fields",
    "clang 19 crashes on this Triton's noinline functions",
}


def pytest_configure():
    for name in (*settings.VARIABLES, "PYTORCH_ROCM_ARCH"):
        if name not in _KEPT:
            os.environ.pop(name, None)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on Linux too
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def _lacking(item):
    if item.get_closest_marker("clang"):
        from torchext.compiler.toolchain import find_toolchain

        if find_toolchain() is None:
            return "clang and clang-offload-bundler"
    if item.get_closest_marker("rocm_libs") and not os.environ.get("TORCHEXT_TEST_ROCM"):
        return "ROCm's HIP and comgr under $TORCHEXT_TEST_ROCM"
    return None


@functools.cache
def _has_amd_gpu():
    from torchext.loader import hip

    try:
        return bool(hip.devices())
    except TorchextError:
        return False


def pytest_runtest_setup(item):
    if tool := _lacking(item):
        pytest.skip(f"needs {tool}")
    if item.get_closest_marker("hip_device") and not _has_amd_gpu():
        pytest.skip("needs an AMD GPU")


def _fail_if_skipped_in_ci(report):
    if not (report.skipped and os.environ.get("CI")):
        return report
    if hasattr(report, "wasxfail"):
        cause = f"expected to fail: {vars(report).pop('wasxfail')}"
    else:
        cause = report.longrepr[2].removeprefix("Skipped: ")
    if cause not in _MAY_SKIP | (_MAY_SKIP_IN_THE_MATRIX if os.environ.get("TORCHEXT_TEST_ROW") else set()):
        report.outcome, report.longrepr = "failed", f"CI may not skip this: {cause}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _point_caches_at(directory, monkeypatch):
    monkeypatch.setenv(settings.CACHE_DIR, str(directory / "torchext"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(directory / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(directory / "inductor"))


@pytest.fixture(scope="session", autouse=True)
def _caches_of_shared_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        _point_caches_at(tmp_path_factory.mktemp("caches"), monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _empty_caches(tmp_path_factory, monkeypatch):
    """Each test, with the processes that it starts, has empty caches and counts of its own."""
    for name in [name for name in os.environ if name.startswith("_TORCHEXT_")]:
        monkeypatch.delenv(name)
    _point_caches_at(tmp_path_factory.mktemp("caches"), monkeypatch)
