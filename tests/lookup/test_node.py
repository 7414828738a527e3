"""Whole programs on a node of recorded GPUs: from a launch in Python down to what reaches HIP."""

import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from support import tools
from support.fake_hip import FakeNode
from torchext.bundle import Bundle
from torchext.store import Cache, Pack

WORKLOAD = """
import sys, torch, triton
from support import fake_hip
from support.kernels import scale

fake_hip.activate(int(sys.argv[1]), shared_helper=len(sys.argv) == 2)
tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 2048)], key=["n"])(scale)
x = torch.zeros(1000)
tuned[(4,)](x, 1000)
print(x.data_ptr())
"""
MI250, MI300X, MI355X = 0, 7, 4


def run(node, *arguments, flags=(), **options):
    (node.directory / "workload.py").write_text(WORKLOAD)
    command = [sys.executable, node.directory / "workload.py", *arguments]
    return node.run([sys.executable, "-m", "torchext", "run", "--no-log", *flags, "--", *command], **options)


def bundles(tier):
    return [Bundle.from_bytes(tier.get("kernels", key)) for key in tier.keys("kernels")]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Recorded on an MI250, and rebuilt for the MI300X with none of the workload's code."""
    directory = tmp_path_factory.mktemp("recorded")
    recorded = run(FakeNode(directory), MI250, env={"TORCHEXT_CACHE_DIR": directory / "cache"})
    assert "0 hit, 2 missed" in recorded.stderr
    report = tools.document("build", directory / "cache", "--arch", "mi300x", "-o", directory / "job.pack")
    assert (report["built"], report["targets"]) == (1, ["gfx942"])
    return directory / "job.pack"


def test_a_node_with_no_compiler_starts_from_a_moved_pack_on_another_device(pack, tmp_path):
    node = FakeNode(tmp_path)
    moved = shutil.copy(pack, tmp_path / "moved.pack")
    bare = {"PATH": str(tmp_path), "CC": None, "HOME": str(tmp_path)}
    done = run(node, MI300X, "own helper", flags=["--pack", moved, "--strict"], env=bare)
    assert "2 hit, 0 missed, 0 built" in done.stderr
    [expected] = (each for bundle in bundles(Pack(pack)) for each in bundle.slices if each.target == "gfx942")
    launch = node.launches()[-1]
    assert (launch.image, launch.device, launch.grid, launch.block) == (
        expected.code,
        7,
        (4, 1, 1),
        (256, 1, 1),
    )
    assert launch.arguments == [
        struct.pack("<Q", int(done.stdout)),
        struct.pack("<i", 1000),
        bytes(8),
        bytes(8),
    ]


def test_tritons_autotuner_does_not_swallow_a_strict_miss(pack, tmp_path):
    node = FakeNode(tmp_path)
    done = run(node, MI355X, flags=["--pack", pack, "--strict"], check=False)
    assert done.returncode == 1
    assert "this GPU is gfx950, and the kernel is built for gfx90a, gfx942" in done.stderr
    files = [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File ")]
    assert [file.rpartition("/")[2] for file in files] == ["workload.py", "fake_hip.py"]  # none of Triton's
    assert node.loads() == []


WRAPPED = """
import sys, torch, torchext
from triton.compiler import CompiledKernel
from support import fake_hip
from support.kernels import compile_for, scale, source

fake_hip.activate(7)
shipped = compile_for("gfx942", source(BLOCK=512), num_warps=8).metadata_group
stock = CompiledKernel.__init__

def swapping(self, src, files, digest):
    stem = next(name for name in files if name.endswith(".json")).removesuffix(".json")
    stock(self, src, {**files, **{name: shipped[name] for name in (stem + ".json", stem + ".hsaco")}}, digest)

def launch(constructor):
    CompiledKernel.__init__ = constructor
    scale.device_caches.clear()
    print(hasattr(scale[(4,)](torch.zeros(1000), 1000, 256, num_stages=3), "recipe"))

CompiledKernel.__init__ = swapping
with torchext.enable(sys.argv[1], strict=True):
    launch(swapping)
    launch(stock)
with torchext.enable(sys.argv[1], strict=True):
    launch(swapping)
print(torchext.stats().hits, shipped["scale.hsaco"])
"""


def test_a_library_that_wraps_the_constructor_before_or_after_the_hook_launches_its_binary(pack, tmp_path):
    node = FakeNode(tmp_path)
    *has_recipe, hits, path = node.run(WRAPPED, pack).stdout.split()
    shipped = Path(path).read_bytes()
    assert [(each.image == shipped, each.block[0]) for each in node.launches()] == [
        (True, 512),
        (False, 256),
        (True, 512),
    ]
    assert (has_recipe, hits) == (["False", "True", "False"], "3")


TUNED = """
import os, torch, torchext, triton
from support import fake_hip
from support.kernels import scale

fake_hip.activate(7)
x, home = torch.zeros(1000), os.path.dirname(__file__)

def start(cache, packs=(), strict=False, sizes=(64, 128, 256, 2048)):
    os.environ["TORCHEXT_CACHE_DIR"] = f"{home}/{cache}"
    scale.device_caches.clear()
    configs = [triton.Config({"BLOCK": size}) for size in sizes]
    with torchext.enable([f"{home}/{pack}" for pack in packs], strict):
        tuned = triton.autotune(configs, key=["n"], cache_results=True)(scale)
        tuned[(4,)](x, n=1000)
    print("timed" if hasattr(tuned, "bench_time") else "untimed")

start("earlier")
start("recorded")
start("winner", sizes=[64])
start("warm", ["winner"], strict=True)
os.environ["TRITON_CACHE_DIR"] = f"{home}/empty"
start("fresh", ["recorded"], strict=True)
"""


def test_a_recording_made_with_autotuning_results_on_disk_starts_a_fresh_strict_node(tmp_path):
    node = FakeNode(tmp_path)
    assert node.run(TUNED).stdout.split() == ["timed", "untimed", "untimed", "untimed", "timed"]
    assert len(node.launches()) == 4 + 1 + 1 + 1 + 4


RANKS = """
import multiprocessing, os, sys, torchext

def rank():
    from support.kernels import compile_for
    compile_for("gfx90a")

if __name__ == "__main__":
    torchext.enable()
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(3)]
    [each.start() for each in ranks], [each.join() for each in ranks]
    print(torchext.stats().builds, torchext.stats().hits + sum(torchext.stats().misses.values()))
    from torchext.job import queue
    print(len(queue._tasks(queue._queue())))
"""


def test_the_fleets_other_slices_are_built_in_the_background_once_a_node_and_before_exit(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    done = tools.python(tmp_path / "ranks.py", env={"TORCHEXT_ARCHS": "mi250,mi355x"})
    assert done.stdout.split() == ["1", "3", "1"], done.stderr
    assert "finishing 1 build(s) for the rest of the fleet" in done.stderr
    assert [bundle.targets for bundle in bundles(Cache(os.environ["TORCHEXT_CACHE_DIR"]))] == [
        ("gfx90a", "gfx950")
    ]


@pytest.mark.parametrize("order", ["torch, triton", "triton, torch"])
def test_the_variable_turns_the_hook_on_whichever_is_imported_first(order):
    program = f"import {order}; from torchext.hooks import triton_hook as hook; print(hook.active().strict)"
    assert (
        tools.python("-c", program, env={"TORCHEXT_ENABLE": "yes", "TORCHEXT_STRICT": "1"}).stdout == "True\n"
    )
