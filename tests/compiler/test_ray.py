"""Builds on a real Ray cluster of one node, on loopback."""

import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from support import kernels
from support.kernels import record
from support.offline import offline
from torchext.building.session import BuildSession
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.ensuring import ensure
from torchext.errors import BuildError
from torchext.store import Store

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short_path:
        for name, value in offline(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "it would listen beyond loopback"
        cluster = ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_dashboard=False,
            _temp_dir=short_path,
        )
        assert cluster.address_info["gcs_address"].startswith("127.0.0.1:")
        yield cluster.address_info["gcs_address"]
        ray.shutdown()


def test_ray_gives_the_local_slices_even_if_a_worker_is_killed(address, tmp_path):
    def die_once(function, *arguments):
        if not Path(tmp_path, "died").exists():
            Path(tmp_path, "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    recipe, targets = record(kernels.source(), "gfx90a", {}), ["gfx90a", "gfx950"]
    codegen = choose_codegen()
    with BuildSession(Store.open(), codegen, ray=address) as session:
        call = session._pool.call
        session._pool.call = lambda *arguments: call(die_once, *arguments)
        session.submit(recipe, targets)
        assert session.finish(None, []).built == 2
    local = ensure(recipe, targets, Store.open(cache_dir=tmp_path / "local"), codegen)
    assert (tmp_path / "died").exists()
    assert ensure(recipe, targets, Store.open(), codegen).bundle == local.bundle


def test_a_worker_with_another_triton_is_refused(address):
    recipe = record(kernels.source(), "gfx90a", {})
    with BuildSession(Store.open(), "triton", ray=address) as session:
        session.submit(replace(recipe, identity=replace(recipe.identity, triton="3.1.0 (0123)")), ["gfx942"])
        with pytest.raises(BuildError, match=r"recorded with Triton 3\.1\.0 \(0123\), and this is 3\."):
            session.wait()
