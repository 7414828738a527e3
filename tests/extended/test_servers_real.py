"""Against the real vLLM and SGLang packages. docs/development.md says how to install them for this."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import fake_hip
from support.launching import TORCHEXT, document, torchext, write_program
from torchext.bundle import Bundle
from torchext.store import Pack

VLLM = os.environ.get("TORCHEXT_TEST_VLLM")
SGLANG = os.environ.get("TORCHEXT_TEST_SGLANG")
ISOLATED = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # so that only the server's loader can turn the hook on
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def serve(tmp_path, gpu, *options):
    """Runs the worker under `torchext run vllm`, on a node with empty caches."""
    node = fake_hip.FakeNode(tmp_path, [gpu])
    worker = shlex.join([sys.executable, str(Path(__file__).with_name("vllm_worker.py"))])
    write_program(node.directory / "bin/vllm", f"exec {worker}")
    environ = {
        "PATH": f"{node.directory}/bin:{os.environ['PATH']}",
        "PYTHONPATH": f"{node.environ['PYTHONPATH']}:{VLLM}",
        "TORCHEXT_CACHE_DIR": node.directory / "cache",
        "TRITON_CACHE_DIR": node.directory / "triton",
        "CUDA_VISIBLE_DEVICES": "",  # as in a Ray actor: vLLM then keeps Triton though it finds no GPU
        **ISOLATED,
    }
    finished = node.run([*TORCHEXT, "run", "vllm", "--json", *options, "--", "serve", "m"], env=environ)
    return node, json.loads(finished.stdout)["stats"]


@pytest.mark.skipif(not VLLM, reason="needs $TORCHEXT_TEST_VLLM")
def test_vllms_kernels_are_recorded_on_one_gpu_and_served_on_another_under_strict(tmp_path):
    recorder, stats = serve(tmp_path, fake_hip.MI250)
    assert stats["builds"] == len(recorder.loads()) >= 20

    path = tmp_path / "vllm.pack"
    built = torchext("build", recorder.directory / "cache", "--arch", "mi250,mi300x", "-o", path, "--json")
    assert built.returncode == 0, document(built)
    pack = Pack(path)
    bundles = [Bundle.from_bytes(pack.get("kernels", key)) for key in pack.keys("kernels")]
    assert [set(bundle.targets) for bundle in bundles] == [{"gfx90a", "gfx942"}] * stats["builds"]

    node, stats = serve(tmp_path, fake_hip.MI300X, "--pack", path, "--strict")
    assert (stats["hits"], stats["builds"], stats["misses"]) == (len(bundles), 0, {})
    slices = {bundle.select(fake_hip.MI300X.target_id).code for bundle in bundles}
    assert {launch.image for launch in node.launches()} == slices


@pytest.mark.skipif(not SGLANG, reason="needs $TORCHEXT_TEST_SGLANG")
@pytest.mark.parametrize("enable", ["0", "1"])
def test_sglangs_loader_turns_the_hook_on_only_when_asked(enable):
    script = (
        "import triton; from sglang.srt.plugins import load_plugins;"
        "from torchext.hooks import triton_hook as hook;"
        "before = hook.active(); load_plugins(); print(before, hook.active() is not None)"
    )
    environ = {**os.environ, **ISOLATED, "PYTHONPATH": SGLANG, "TORCHEXT_ENABLE": enable}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environ, text=True)
    assert shown.splitlines()[-1] == f"None {enable == '1'}"
