"""Each way of installing, into a new environment outside the checkout. These use the package index."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import tools
from support.wheelhouse import make_environment

ROOT = tools.TESTS.parent


def run(*command, **options):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environ, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the checkout's files, the sdist built from it, and the wheel built from that."""
    directory = tmp_path_factory.mktemp("sources")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy := directory / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    git = ["git", "-C", directory / "repository", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "copy"]):
        run(*git, *step)
    run(sys.executable, "-m", "build", "--outdir", directory, directory / "repository")
    [wheel], [sdist] = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{directory}/repository"}


def test_the_wheel_is_abi3_and_carries_types_header_and_licence(sources):
    assert "-cp310-abi3-" in sources["wheel"].name
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {"torchext/py.typed", "torchext/include/torchext.h", "torchext/bundle/_shim.abi3.so"} <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_main_job_runs_after_installing(sources, kind, tmp_path):
    site = make_environment(tmp_path / "env", torch=None)
    for package in Path(sysconfig.get_path("purelib")).iterdir():  # spares a download of torch
        if "torchext" not in package.name and package.suffix != ".pth":
            (site / package.name).symlink_to(package)
    run(tmp_path / "env/bin/python", "-m", "pip", "install", sources[kind], cwd=tmp_path)
    located = run(
        tmp_path / "env/bin/python", "-c", "import torchext; print(torchext.__file__)", cwd=tmp_path
    )
    assert located.startswith(str(site))
    shutil.copy(ROOT / "examples/transformer.py", tmp_path)
    command = ["build", "transformer.py:make", "--arch", "mi250,mi300x", "-o", "example.pack", "--json"]
    report = json.loads(run(tmp_path / "env/bin/torchext", *command, cwd=tmp_path))
    assert (report["built"] > 0, report["graphs"], (tmp_path / "example.pack").exists()) == (True, 2, True)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_rocms_torch_and_triton_are_left_alone(sources, installer, tmp_path):
    site = make_environment(
        tmp_path / "env", torch="2.12.0a0+rocm7.2.git1a2b3c", cuda=None, hip="7.2", pip=True
    )
    (site / "triton").mkdir()
    (site / "triton/__init__.py").write_text("from_rocm = True\n")
    (info := site / "triton_rocm-3.7.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: triton-rocm\nVersion: 3.7.0\n")

    def theirs():
        found = (path for pattern in ("torch[-.]*", "triton*") for path in site.glob(pattern))
        return {
            file: file.read_bytes() for path in found for file in (path, *path.rglob("*")) if file.is_file()
        }

    before, python = theirs(), tmp_path / "env/bin/python"
    pip = [python, "-m", "pip", "install"]
    run(
        *(pip if installer == "pip" else [sys.executable, "-m", "uv", "pip", "install", "-p", python]),
        sources["wheel"],
    )
    assert theirs() == before
    assert "build" in run(tmp_path / "env/bin/torchext", "--help")
