"""Files of every released format stay readable. Never regenerate a fixture: add one for a new format.

Each holds a kernel and its recipe, which `torchext build` made from `x * 2 + 1`, and one tuning entry.
"""

import shutil
from unittest import mock

import pytest

from support.stores import FIXTURES, contents, make_pack
from torchext.bundle import Bundle, check_code_object
from torchext.compiler.recipe import Recipe
from torchext.store import Cache, Pack, entry, open_tier, write_pack
from torchext.store.verification import verify_pack
from torchext.store.writing import merge_packs, thin_pack
from torchext.targets import parse_archs

TARGETS = ("gfx90a", "gfx942", "gfx950")


@pytest.mark.parametrize("name", ["v1.pack", "v1-cache"])
def test_format_1_gives_its_kernel_and_recipe(name):
    tier = open_tier(FIXTURES / name)
    assert tier.kinds() == ["kernels", "recipes", "tuning/gfx942"]
    (key,) = tier.keys("kernels")
    bundle, recipe = Bundle.from_bytes(tier.get("kernels", key)), Recipe.from_bytes(tier.get("recipes", key))
    assert bundle.name == recipe.name == "triton_poi_fused_add_mul_0"
    assert (bundle.targets, recipe.key) == (TARGETS, key)
    for each in bundle.slices:
        check_code_object(each.code, each.launch, each.target, bundle.signature)
        assert recipe.covers(each.target)
    assert tier.get("tuning/gfx942", key) == b'{"XBLOCK": 64}'


def test_a_pack_of_format_1_is_complete_and_can_be_added_to(tmp_path):
    old = Pack(FIXTURES / "v1.pack")
    assert verify_pack(old, parse_archs(TARGETS)).problems == []
    assert old.manifest.software.triton.startswith("3.8.0")
    path = make_pack(shutil.copy(old.path, tmp_path), software=old.manifest.software, extend=True)
    assert contents(old).items() < contents(Pack(path)).items()


def test_this_release_writes_the_files_of_format_1(cache):
    old = Cache(FIXTURES / "v1-cache", read_only=True)
    for name, data in contents(Pack(FIXTURES / "v1.pack")).items():
        cache.put(*name, data)
        assert cache.main.file(*name).read_bytes() == old.main.file(*name).read_bytes()


@pytest.mark.parametrize("how", ["add", "copy", "merge", "thin"])
def test_frames_of_edition_2_open_and_are_left_out_of_a_new_pack(tmp_path, how):
    frames = [("frames/gfx942", str(n) * 64, b'{"key": {"edition": %d}}\npickles' % n) for n in (2, 3)]
    with mock.patch.object(entry, "is_retired", return_value=False):
        old, path = Pack(make_pack(tmp_path / "old.pack", targets=["gfx942"], more=frames)), tmp_path / "new"
    assert verify_pack(old, parse_archs("gfx942")).problems == []
    entries = [(*name, data) for name, data in contents(old).items()]
    software = old.manifest.software
    {
        "add": lambda: write_pack(
            shutil.copy(old.path, path), [], software=software, profiles=[], extend=True
        ),
        "copy": lambda: write_pack(path, entries, software=software, profiles=["mi300x"]),
        "merge": lambda: merge_packs([old.path], path),
        "thin": lambda: thin_pack(old.path, ["gfx942"], path),
    }[how]()
    assert contents(old).keys() - contents(Pack(path)).keys() == {("frames/gfx942", "2" * 64)}
    assert verify_pack(Pack(path), parse_archs("gfx942")).problems == []
