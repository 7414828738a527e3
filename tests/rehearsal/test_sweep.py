"""The virtual GPU against torch's own samples and names: a fixed share, or all under scripts/extended."""

import re
from importlib.metadata import version

import pytest

from support import sweep, tools

pytestmark = pytest.mark.slow
MANUAL = (tools.TESTS.parent / "docs/virtual-gpu.md").read_text()
IS_DOCUMENTED = version("torch").startswith("2.14.")  # other releases have other operators

# One for each kind of fault that the virtual GPU has had.
REGRESSIONS = [
    "abs",
    "ldexp",
    "to_sparse",
    "nn.functional.multi_margin_loss",
    "jiterator_unary",
    "nn.GRUCell",
    "linalg.eig",
    "nn.LazyConv1d",
]
# Torch's meta kernels follow ROCm's attention here, and the stand-in node NVIDIA's.
ROCMS_OWN = {f"torch.ops.aten._{kind}_attention_forward" for kind in ("flash", "efficient")}
# These fail on a ROCm node too.
NVIDIAS = {"GreenContext", "get_gencode_flags", "shared_memory_per_block_optin", "get_device_capability"}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        found = sweep.run(tmp_path_factory.mktemp("sweep"), 1 if tools.EXTENDED else 0.02, REGRESSIONS)
    for verdict, calls in found["calls"].items():
        print(f"{verdict}: {len(calls)} calls of {len({name for name, _ in calls})} entries")
    print(f"{len(found['names'])} names, and {found['lacking'][0]} operators with a GPU kernel")
    return found


def listed(heading):
    """Whether the manual's section names something, perhaps by a pattern with `*`."""
    section = MANUAL.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    patterns = [re.escape(each).replace(r"\*", ".*") for each in re.findall(r"`([^`]+)`", section)]
    return lambda name: any(re.fullmatch(rf"(.*[.:])?{pattern}", name) for pattern in patterns)


def faults(found, verdict):
    return {key: results for key, results in found["calls"][verdict].items() if key[0] not in ROCMS_OWN}


def test_operators_and_modules_give_a_nodes_shapes_and_types(found):
    assert len(found["calls"]["as on the node"]) > 300
    wrong = faults(found, "raises") | faults(found, "other shapes")
    assert {name: str(each) for (name, _), each in wrong.items()} == {}


def test_their_strides_are_a_nodes_unless_the_manual_says_otherwise(found):
    is_listed = listed("Where strides differ")
    assert {key: each for key, each in faults(found, "other strides").items() if not is_listed(key[0])} == {}


def test_public_names_work_or_are_refused_by_name(found):
    failed = {name: error for name, error in found["names"].items() if error}
    assert len(found["names"]) - len(failed) > 20
    for name, error in failed.items():
        last = name.rpartition(".")[2]
        assert last in NVIDIAS or (sweep.REFUSAL.match(error) and error.endswith(last)), (name, error)


def test_the_manual_lists_each_refusal(found):
    errors = [
        *(ours for ours, *_ in found["calls"]["refused"].values()),
        *filter(None, found["names"].values()),
    ]
    refused = {match[1] for match in map(sweep.REFUSAL.match, errors) if match}
    assert "torch.cuda.jiterator" in refused
    names = [*refused, *(found["lacking"][1] if IS_DOCUMENTED else ())]
    assert [name for name in names if not listed("What is refused")(name)] == []
