"""A pack built by GPU name, with no GPU, starts ordinary programs on nodes that share none of its guesses."""

import os
import subprocess
from importlib.metadata import version

import pytest

from support import tools
from support.fake_hip import MI250, MI300X
from support.node import PROGRAMS, RocmNode
from torchext import needs
from torchext.bundle import CodeObject
from torchext.compiler.recipe import Recipe
from torchext.lookup.earlier import TOO_OLD
from torchext.store import open_pack

RELEASE = "36182c0"  # the first commit whose packs must go on hitting
RELEASE_BUILDS_HERE = version("torch")[:4] in ("2.12", "2.13", "2.14", "2.16") and hasattr(os, "memfd_create")
OLD_MI300X = MI300X._replace(registers=65536)  # as ROCm 6.3 reports it
BUILDS = {
    "inference": [],
    "convolution:train:autocast": ["--train", "--autocast", "bf16"],
    "mlp:overhead": ["--mode", "reduce-overhead"],
    "lowered:train:overhead": ["--train", "--mode", "reduce-overhead"],
}


def build(directory, programs, archs, first=None):
    machine, pack = RocmNode(directory, [], first=first), directory / "programs.pack"
    for program in programs:
        source = f"{PROGRAMS}:{program.partition(':')[0]}"
        machine.torchext("build", source, *BUILDS.get(program, []), "--arch", archs, "-o", pack)
    assert machine.loads() == []
    return pack


def assert_served(outcomes):
    for program, outcome in outcomes.items():
        assert (outcome["raised"], outcome["misses"]) == (None, []), program
        assert outcome["kernels"] > 0, program
        assert outcome["graphs"] > 0 or program not in BUILDS


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return build(tmp_path_factory.mktemp("built"), [*BUILDS, "side_stream", "kernels_alone"], "mi300x")


@pytest.fixture(scope="module")
def started(pack):
    node = RocmNode(pack.parent, [MI250] * 5 + [MI300X] * 3)
    # Torch caches no graph that names a stream, so that program gets its kernels alone.
    others = ("inference:inductor", "side_stream:own", "kernels_alone")
    return node, node.start(*BUILDS, *others, pack=pack, env={"DEVICE": 5})


def test_inference_training_and_cuda_graphs_start_under_strict(started):
    node, outcomes = started
    assert_served(outcomes)
    assert outcomes["inference"]["graphs"] == 2 * 2  # on each side of a break: first shapes, then dynamic
    assert outcomes["inference:inductor"]["graphs"] == 2 * 2
    assert outcomes["lowered:train:overhead"]["graphs"] == 2  # its forward and its backward
    assert node.calls("hipGraphLaunch")


def test_every_launch_is_of_this_gpus_slice_on_the_programs_device(started):
    launches = started[0].launches()
    assert {(each.device, CodeObject.parse(each.image).target) for each in launches} == {(5, "gfx942")}
    assert {"double", "triton_red", "triton_poi"} <= {each.kernel[:10] for each in launches}


def reductions(node):
    return {each.image for each in node.launches() if each.kernel.startswith("triton_red_fused_var")}


def test_the_pack_and_its_winners_serve_any_figure_for_registers(pack, started):
    # So few that Inductor adds configs to the reduction, whichever compiler built it.
    scant = RocmNode(pack.parent, [MI300X._replace(registers=8192)])
    outcomes = scant.start("inference:own", "inference", pack=pack, env={"TORCHEXT_ENABLE": 1})
    assert_served(outcomes)
    assert reductions(scant) > reductions(started[0])
    assert scant.calls("hipEventElapsedTime")

    old = RocmNode(pack.parent, [OLD_MI300X])
    assert_served(old.start("inference", pack=f"{pack},{scant.cache}"))
    assert old.calls("hipEventElapsedTime") == []


def test_a_block_that_each_graph_halves_again_is_in_the_pack_down_to_the_smallest(pack):
    store = open_pack(pack)
    kernels = [Recipe.from_bytes(store.get("recipes", key)).identity for key in store.keys("recipes")]
    blocks = {each.specialisation["R0_BLOCK"] for each in kernels if "red_fused_var" in each.name}
    assert blocks >= {"2048", "1024", "512", "256", "128", "64"}


def test_another_attention_library_is_a_miss_that_names_it(pack):
    [outcome] = RocmNode(pack.parent, [MI300X]).start("inference:ck", pack=pack).values()
    assert "other option: torch.backends.cuda.preferred_rocm_fa_library() is 'Ck' here" in outcome["raised"]


def test_a_broken_hip_is_reported_as_itself(pack):
    node = RocmNode(pack.parent, [MI300X], fail=("hipModuleLoad", 209))
    [outcome] = node.start("mlp:overhead", pack=pack).values()
    assert "hipErrorNoBinaryForGpu" in outcome["raised"]
    assert outcome["misses"] == []


@pytest.mark.slow
def test_a_torch_that_lacks_what_a_feature_needs_costs_a_warning_and_that_feature(pack):
    features = ("GRAPHS", "WINNERS", "COMPILE_PROCESSES", "WARM_RECORDING", "AOTI_KERNELS", "DEFAULT_BACKEND")
    outcomes = RocmNode(pack.parent, [MI300X]).start(
        *(f"mlp:overhead:{name}" for name in features), pack=pack
    )
    for name, outcome in zip(features, outcomes.values(), strict=True):
        [warning] = outcome["warnings"]
        assert (
            warning
            == f"torchext: {getattr(needs, name).without}: torch.renamed does not exist in this release"
        )
        assert (outcome["raised"], outcome["misses"], outcome["kernels"] > 0) == (None, [], True), name
        assert outcome["graphs"] == (name != "GRAPHS")


@pytest.mark.skipif(not RELEASE_BUILDS_HERE, reason="that release could not build here")
def test_a_pack_of_the_first_release_starts_the_nodes_that_it_did_and_the_newer_ones(tmp_path):
    root = tools.TESTS.parent
    archive = subprocess.run(["git", "archive", RELEASE, "torchext"], cwd=root, capture_output=True)
    assert archive.returncode == 0, "this test needs the repository's history"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    bundle = tmp_path / "torchext/bundle/__init__.py"  # it runs on today's shim, less one unused name
    bundle.write_text(bundle.read_text().replace(", mismatch", ""))
    startup = tmp_path / "torchext/inductor/virtual/gpu.py"  # and on today's answers, less one question
    startup.write_text(startup.read_text().replace("native.library().torchext_properties_were_read()", "0"))
    libraries = {path.name: path for path in root.glob("torchext/**/*.so")}
    (tmp_path / "torchext/bundle/_shim.abi3.so").symlink_to(libraries["_shim.abi3.so"])
    (tmp_path / "torchext/inductor/virtual/libtorchext_virtual.so").symlink_to(
        libraries["libtorchext_virtual.so"]
    )

    programs = ["mlp:overhead", "convolution:train:autocast"]
    pack = build(tmp_path, programs, "mi300x", first=tmp_path)
    assert b"registers=65536" in b"".join(graphs_of(pack))
    for gpu in (OLD_MI300X, MI300X):
        outcomes = RocmNode(tmp_path, [gpu]).start(*programs, pack=pack)
        if version("torch").startswith("2.12"):  # its key is the same for float16 and bfloat16
            assert TOO_OLD.detail in outcomes.pop(programs[1])["raised"]
        assert_served(outcomes)


def graphs_of(path):
    pack = open_pack(path)
    return [pack.get("graphs/gfx942", key) for key in pack.keys("graphs/gfx942")]
