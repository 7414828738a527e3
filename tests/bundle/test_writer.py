import subprocess
from dataclasses import replace

import pytest

from support.stock_kernels import run_bundler, stock_bundle
from torchext.bundle import Bundle
from torchext.bundle.writer import ALIGNMENT
from torchext.compiler.toolchain import find_clangs
from torchext.errors import BundleError

TARGETS = ("gfx1100", "gfx90a:xnack+", "gfx90a:xnack-", "gfx942", "gfx950")


def bundlers(bundle):
    """Each bundler, with the slices whose processors it knows. It misspells the ID of any other."""
    toolchains = [candidate.toolchain for candidate in find_clangs() if candidate.toolchain]
    assert toolchains
    older = bundle.only(set(bundle.targets) - {"gfx950"})
    return [(toolchain.bundler, bundle if toolchain.major >= 20 else older) for toolchain in toolchains]


@pytest.mark.clang
@pytest.mark.parametrize("size", [1, ALIGNMENT - 1, ALIGNMENT, ALIGNMENT + 1])
def test_the_embedded_writers_bytes_equal_each_bundlers(tmp_path, size):
    bundle = stock_bundle(*TARGETS)
    bundle = replace(bundle, slices=(replace(bundle.slices[0], code=b"x" * size), *bundle.slices[1:]))
    for bundler, known in bundlers(bundle):
        assert known.to_bytes() == run_bundler(bundler, tmp_path, known.entries(), "--bundle-align=4096"), (
            bundler
        )


@pytest.mark.clang
def test_each_bundler_gives_back_each_slice(tmp_path):
    bundle = stock_bundle(*TARGETS)
    (tmp_path / "in").write_bytes(bundle.to_bytes())
    for bundler, known in bundlers(bundle):
        for item in known.slices:
            target = f"--targets=hipv4-amdgcn-amd-amdhsa--{item.target}"
            command = [bundler, "--unbundle", "--type=o", target, "--input=in", "--output=-"]
            assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout == item.code


def test_the_bytes_do_not_depend_on_the_order_of_slices_or_keys():
    first, second = stock_bundle("gfx90a", "gfx942").slices
    one = Bundle("k", (), (replace(first, metadata={"a": 1, "b": 2}), second))
    other = Bundle("k", (), (second, replace(first, metadata={"b": 2, "a": 1})))
    assert one.to_bytes() == other.to_bytes()


def test_what_the_reader_or_hip_would_refuse_is_not_written():
    bundle = stock_bundle("gfx942")
    many = tuple(replace(bundle.slices[0], target=f"gfx{index}:sramecc+:xnack+") for index in range(60))
    for bad, words in [
        (replace(bundle, slices=many), "HIP reads 4096"),
        (replace(bundle, slices=bundle.slices * 2), "two entries for gfx942"),
        (replace(bundle, name="a\tb"), "cannot hold the name"),
        (stock_bundle("gfx942", warps=0), "number of warps"),
    ]:
        with pytest.raises(BundleError, match=words):
            bad.to_bytes()
