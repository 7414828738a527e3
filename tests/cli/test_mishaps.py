"""A build whose process is signalled, or whose streams or temporary directory are of no use."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from support import kernels, tools
from support.tasks import is_gone, until
from torchext.cli.main import main
from torchext.compiler.codegen import choose_codegen
from torchext.compiler.ensuring import ensure
from torchext.store import Cache, Pack, Store

TORCHEXT = [sys.executable, "-m", "torchext"]


@pytest.fixture
def build(tmp_path):
    """The arguments of a quick build: one recorded kernel, for one more GPU."""
    recipe = kernels.record(kernels.source(), "gfx90a", {})
    ensure(recipe, ["gfx90a"], Store(Cache(tmp_path / "recorded")), choose_codegen("triton"))
    return ["build", str(tmp_path / "recorded"), "--arch", "mi300x", "-o", str(tmp_path / "a.pack")]


@pytest.mark.parametrize(("command", "number"), [("build", signal.SIGTERM), ("verify", signal.SIGHUP)])
def test_a_signal_gives_a_document_and_leaves_nothing(tmp_path, command, number):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "slow.py").write_text("import os, time\ndef make(): print(os.getpid()); time.sleep(600)")
    pack = [tools.TESTS / "store/fixtures/v1.pack"] if command == "verify" else []
    arguments = [*TORCHEXT, command, *pack, f"{tmp_path}/slow.py:make", "--arch", "mi250", "--json"]
    arguments += ["--log", log := tmp_path / "log"]
    env = {**os.environ, "TMPDIR": tmp_path / "tmp"}
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE) as process:
        [pid] = until(lambda: log.exists() and re.findall(r"\] (\d+)\n", log.read_text()))
        process.send_signal(number)
        assert json.loads(process.stdout.read())["error"]["message"] == "interrupted"
    assert (process.returncode, os.listdir(tmp_path / "tmp")) == (128 + number, [])
    assert until(lambda: is_gone(pid))


@pytest.mark.parametrize(
    ("streams", "status"), [("<&- >&- 2>&-", 0), ("2>/dev/full", 0), (">/dev/full 2>/dev/null", 1)]
)
def test_a_closed_or_full_stream_does_not_cost_the_pack(build, tmp_path, streams, status):
    done = subprocess.run(["sh", "-c", f'"$@" {streams}', "sh", *TORCHEXT, *build], stdout=subprocess.DEVNULL)
    assert (done.returncode, Pack(tmp_path / "a.pack").manifest.slices["gfx942"]) == (status, 1)


def test_a_full_temporary_directory_is_named(build, tmp_path):
    (small := tmp_path / "small").mkdir()
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=8k none "$0" && exec "$@"', small]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs user and mount namespaces")
    command = [*mount, *TORCHEXT, *build[:-2], "--codegen", "triton"]
    done = subprocess.run(command, env={**os.environ, "TMPDIR": small}, capture_output=True, text=True)
    assert (done.returncode, f"the temporary directory, {small}, is full" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "~nouser/x.pack"], "there is no such user"),
        (["--option", "a={[]}"], "is not a model"),
        (["--train", "--optimizer", "SGD(lr={[]})"], "cannot read the optimizer"),
    ],
)
def test_odd_text_is_a_usage_error(build, flags, words, capsys):
    assert main([*build, *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.clang
def test_what_the_bundler_made_is_what_is_shipped(build, tmp_path, monkeypatch):
    marking = f'"{choose_codegen("clang").toolchain.bundler}" "$@" && printf bundler; exit'
    clang = tools.faulty_toolchain(tmp_path / "bin", bundler=marking)
    clang.with_name("broken").touch()
    monkeypatch.setenv("TORCHEXT_CLANG", str(clang))
    packs = [str(tmp_path / name) for name in ("a.pack", "thin.pack", "merged.pack")]
    assert main(build) == 0
    assert main(["pack", "thin", packs[0], "--arch", "mi300x", "-o", packs[1]]) == 0
    assert main(["pack", "merge", *packs[:2], "-o", packs[2]]) == 0
    for pack in map(Pack, packs):
        [key] = pack.keys("kernels")
        assert pack.get("kernels", key).endswith(b"bundler"), pack
