"""A pack built by GPU name, with no GPU, starts ordinary programs on nodes that share none of its guesses."""

import sys

import pytest

from support.fake_hip import MI250, MI300X
from support.node import PROGRAMS, RocmNode
from torchext import needs
from torchext.bundle import CodeObject
from torchext.compiler.recipe import Recipe
from torchext.store import open_pack

OLD_MI300X = MI300X._replace(registers=65536)  # as ROCm 6.3 reports it
BUILDS = {
    "inference": [],
    "convolution:train:autocast": ["--train", "--autocast", "bf16"],
    "mlp:overhead": ["--mode", "reduce-overhead"],
    "lowered:train:overhead": ["--train", "--mode", "reduce-overhead"],
}


def build(directory, programs, archs):
    machine, pack = RocmNode(directory, []), directory / "programs.pack"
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


TWO_RANKS = """
import sys, torch
from support.node.programs import convolution, stand_in_for_libraries
libraries, outputs = stand_in_for_libraries(), []
for device in range(int(sys.argv[1])):
    torch.cuda.set_device(device)
    model, x = convolution()
    with torch.autocast("cuda", torch.bfloat16):
        outputs.append(torch.compile(model.cuda(), backend="multiarch")(x.cuda()))
for each in outputs:  # both have loaded the backward's kernels by now
    each.backward(torch.ones_like(each))
"""


def test_a_rank_takes_the_winner_that_another_found_after_both_had_loaded_the_kernel(pack):
    timings = []
    for ranks in (1, 2):
        node = RocmNode(pack.parent, [MI300X] * 2)
        node.run([sys.executable, "-c", TWO_RANKS], ranks, env={"TORCHEXT_PACKS": pack, "TORCHEXT_STRICT": 1})
        timings.append(len(node.calls("hipEventElapsedTime")))
    assert timings[0] == timings[1] > 0
    assert {each.device for each in node.launches()} == {0, 1}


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
