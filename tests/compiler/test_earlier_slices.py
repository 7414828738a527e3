"""The first release had clang flush denormals where Triton does not. Only those slices are misses."""

import re
import subprocess

import pytest

import torchext
from support import kernels, tools
from support.corpus.case import float_modes
from torchext.cli.main import main
from torchext.compiler.lowering import flushes_denormals

RELEASE = "36182c0"
RECORD = """
import sys, torchext, triton
from support import kernels
assert torchext.__file__.startswith(sys.argv[1])
with torchext.enable():
    for block, flush in ((64, True), (64, False)) if sys.argv[2] == "clang" else ((128, True),):
        triton.compile(
            kernels.source(BLOCK=block),
            target=triton.backends.compiler.GPUTarget("hip", "gfx942", 64),
            options={"allow_flush_denorm": flush},
        )
"""


@pytest.fixture
def pack(tmp_path):
    """With slices that the first release's own code has made."""
    root, cache = tools.TESTS.parent, tmp_path / "cache"
    archive = subprocess.run(
        ["git", "archive", RELEASE, "torchext"], cwd=root, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    bundle = tmp_path / "torchext/bundle/__init__.py"  # it runs on today's shim, less one unused name
    bundle.write_text(bundle.read_text().replace(", mismatch", ""))
    bundle.with_name("_shim.abi3.so").symlink_to(next(root.glob("torchext/**/_shim.abi3.so")))
    source = (tools.TESTS / "support/kernels.py").read_text()
    (tmp_path / "support").mkdir()
    (tmp_path / "support/__init__.py").touch()
    (tmp_path / "support/kernels.py").write_text(re.sub(r"from torchext.*", "", source))
    env = {"TORCHEXT_CACHE_DIR": str(cache), "TORCHEXT_ARCHS": "gfx942"}
    for codegen in ("clang", "triton"):
        done = tools.python(
            "-c", RECORD, tmp_path, codegen, cwd=tmp_path, env={**env, "TORCHEXT_CODEGEN": codegen}
        )
        assert done.returncode == 0, done.stderr
    done = tools.torchext("build", cache, "--arch", "gfx942", "-o", "old.pack", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    return tmp_path / "old.pack"


@pytest.mark.slow
@pytest.mark.clang
def test_an_old_slice_that_flushes_is_a_miss_until_its_pack_is_built_again(pack, monkeypatch, tmp_path):
    stock = float_modes(kernels.compile_for("gfx942", allow_flush_denorm=True).kernel)
    with torchext.enable([pack], strict=True):
        kernels.compile_for("gfx942", allow_flush_denorm=False)
        kernels.compile_for("gfx942", kernels.source(BLOCK=128), allow_flush_denorm=True)
    if not flushes_denormals():
        with (
            torchext.enable([pack], strict=True),
            pytest.raises(torchext.StrictMiss, match="flushes") as miss,
        ):
            kernels.compile_for("gfx942", allow_flush_denorm=True)
        command = miss.value.hint.removeprefix("build it again: torchext ").replace("PACK", str(pack))
        assert main(command.split()) == 0
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path / "empty"))
    with torchext.enable([pack], strict=True):
        assert float_modes(kernels.compile_for("gfx942", allow_flush_denorm=True).kernel) == stock
