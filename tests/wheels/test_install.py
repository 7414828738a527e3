"""The real uv and pip, on new environments. Their only index is the loopback server."""

import hashlib
import io
import json
import os
import tarfile

import pytest

from support.launching import node, write_program
from support.wheelhouse import ABI, PIP, PLATFORM, make_environment, serve, write_wheel
from torchext.cli.main import main
from torchext.runners.system import find_program
from torchext.wheels import install

NAME = f"flash_attn-2.8.1+cu12torch2.10cxx11abiTRUE-{ABI}-{ABI}-{PLATFORM}.whl"
MODULES = {"flash_attn.py": "import einops, flash_attn_2_cuda", "flash_attn_2_cuda.py": ""}


@pytest.fixture
def routes(tmp_path, monkeypatch):
    routes = {}
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    with serve(routes) as (url, _):
        for name, value in {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": url,
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_CACHE_DIR": str(tmp_path / "uv"),
            "UV_DEFAULT_INDEX": url,
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        publish(routes, write_wheel(tmp_path / "einops-1.0-py3-none-any.whl", {"einops.py": ""}))
        yield routes


@pytest.fixture(params=["uv", "pip"])
def tool(request, monkeypatch):
    if not (find_program("uv", node(**os.environ)) if request.param == "uv" else PIP):
        pytest.skip(f"needs {request.param}")
    if request.param == "pip":
        monkeypatch.setattr(install, "find_program", lambda name, system: None)
    return request.param


@pytest.fixture
def wheel(tmp_path, routes, capfd):
    def wheel(*arguments, package="flash-attn"):
        places = ["--python", str(tmp_path / "env"), "--index", os.environ["PIP_INDEX_URL"]]
        code = main(["wheel", package, *places, "--json", *arguments])
        return code, json.loads(capfd.readouterr().out)

    return wheel


def publish(routes, file, project=None):
    data = file.read_bytes()
    link = f'<a href="/files/{file.name}#sha256={hashlib.sha256(data).hexdigest()}">{file.name}</a>'
    routes[f"/{project or file.name.partition('-')[0].replace('_', '-')}/"] = link.encode()
    routes[f"/files/{file.name}"] = f"/storage/{file.name}"
    routes[f"/storage/{file.name}"] = data


def test_a_wheel_is_installed_and_torch_is_left_alone(tmp_path, routes, wheel, tool):
    site = make_environment(tmp_path / "env", torch="2.12.0+cu128", pip=tool == "pip")
    publish(routes, write_wheel(tmp_path / NAME, MODULES, requires=["torch>=99", "einops"]))
    publish(routes, write_wheel(tmp_path / "torch-99-py3-none-any.whl", {"torch.py": "raise SystemExit"}))
    code, shown = wheel("--install")
    assert (code, shown["installed_by"]) == (0, tool)
    assert (site / "flash_attn.py").read_text() == MODULES["flash_attn.py"]
    assert [info.name for info in site.glob("torch-*")] == ["torch-2.12.0+cu128.dist-info"]


def test_without_install_nothing_is_installed(tmp_path, routes, wheel):
    site = make_environment(tmp_path / "env")
    publish(routes, write_wheel(tmp_path / NAME, MODULES))
    code, shown = wheel()
    assert (code, shown["installed_by"]) == (0, None)
    assert f"/files/{NAME}" in shown["wheel"]
    assert not list(site.glob("flash*"))


def test_pip_takes_over_when_uv_fails(tmp_path, routes, wheel, monkeypatch):
    (make_environment(tmp_path / "env", pip=True) / "einops.py").touch()
    monkeypatch.setenv("PATH", str(write_program(tmp_path / "bin/uv", "exit 2").parent))
    publish(routes, write_wheel(tmp_path / NAME, MODULES))
    assert wheel("--install")[1]["installed_by"] == "pip"


def cut_short(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nPK")


@pytest.mark.parametrize(
    ("extension", "served", "message"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", None, "undefined symbol"),
        ("import os; os.abort()", None, "killed by signal 6"),
        ("", b"something else", "is not the file that the index lists"),
        ("", cut_short, "received 2 bytes, expected 100"),
        ("", 403, "403"),
    ],
)
def test_a_bad_wheel_never_replaces_what_is_installed(tmp_path, routes, wheel, extension, served, message):
    site = make_environment(tmp_path / "env")
    (site / "flash_attn_2_cuda.py").write_text("works = True")
    publish(routes, write_wheel(tmp_path / NAME, {**MODULES, "flash_attn_2_cuda.py": extension}))
    routes.update({f"/storage/{NAME}": served} if served else {})
    code, shown = wheel("--install")
    assert code == 1
    assert message in str(shown["error"])
    assert (site / "flash_attn_2_cuda.py").read_text() == "works = True"


def test_on_rocm_the_source_build_is_given_and_run_when_asked(tmp_path, routes, wheel, tool):
    site = make_environment(tmp_path / "env", "2.12.0+rocm7.2", None, "7.2.1", pip=tool == "pip")
    for module in ("ninja", "packaging", "psutil", "setuptools", "wheel"):
        (site / f"{module}.py").touch()
    built = write_wheel(tmp_path / "causal_conv1d-1.6.1-py3-none-any.whl", {"causal_conv1d.py": ""})
    backend = (
        "import os, shutil, torch\ndef build_wheel(directory, *more, **others):\n"
        f"    open({str(tmp_path / 'seen')!r}, 'w').write(os.environ['HIP_ARCHITECTURES'])\n"
        f"    return os.path.basename(shutil.copy({str(built)!r}, directory))\n"
    )
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    with tarfile.open(source := tmp_path / "causal_conv1d-1.6.1.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": backend, "pyproject.toml": project}.items():
            member = tarfile.TarInfo(f"causal_conv1d-1.6.1/{name}")
            member.size, member.mtime = len(text), 1_700_000_000
            archive.addfile(member, io.BytesIO(text.encode()))
    publish(routes, source)

    code, shown = wheel("--install", "--arch", "mi250,mi300x", package="causal-conv1d")
    assert (code, shown["wheel"], shown["installed_by"]) == (3, None, None)
    assert "HIP_ARCHITECTURES=gfx90a,gfx942 " in shown["source_build"]["command"]
    code, shown = wheel("--install", "--build", "--arch", "mi355x", package="causal-conv1d")
    assert (code, shown["installed_by"]) == (0, tool)
    assert (tmp_path / "seen").read_text() == "gfx950"


def test_an_unreachable_index_does_not_start_a_build(tmp_path, routes, wheel):
    make_environment(tmp_path / "env")
    routes["/flash-attn/"] = 503
    code, shown = wheel("--install", "--build")
    assert (code, shown["error"]["type"]) == (1, "Unreachable")


@pytest.mark.parametrize(
    ("torch", "timeout", "message"),
    [
        (None, 60, "has no torch"),
        ("import time; time.sleep(600)", 0.5, "did not finish in 0.5 s"),
        ("raise OSError('libcudnn.so.9')", 60, "libcudnn.so.9"),
        ("__version__ = '2'; compiled_with_cxx11_abi = bool\nclass version: cuda = None", 60, "neither CUDA"),
    ],
)
def test_an_unfit_interpreter_is_explained(tmp_path, wheel, torch, timeout, message):
    site = make_environment(tmp_path / "env", torch=None)
    if torch:
        (site / "torch.py").write_text(torch)
    code, shown = wheel("--timeout", str(timeout))
    assert code == 3
    assert message in str(shown["error"])
