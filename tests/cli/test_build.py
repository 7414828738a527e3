import json
import os
import signal
import subprocess
import sys
import time

import pytest

from support import kernels, tools
from support.kernels import record
from torchext.bundle import Bundle
from torchext.cli.main import main
from torchext.store import Cache, Pack
from torchext.store.entry import RECIPES

ARCH = ("--arch", "mi250,mi300x")


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    cache = Cache(tmp_path_factory.mktemp("recipes"))
    for warps in (1, 2, 4):
        for block in (64, 512):
            recipe = record(kernels.source(BLOCK=block), "gfx90a", {"num_warps": warps})
            cache.put(RECIPES, recipe.key, recipe.to_bytes())
    return cache.path


def build(source, output, *flags, env=None):
    """From an empty cache."""
    environ = {"TORCHEXT_CACHE_DIR": f"{output}.cache", **(env or {})}
    return tools.document("build", source, *ARCH, "-o", output, "--codegen", "triton", *flags, env=environ)


@pytest.fixture(scope="module")
def reference(recipes, tmp_path_factory):
    output = tmp_path_factory.mktemp("reference") / "whole.pack"
    assert build(recipes, output, "-j", "1")["built"] == 12
    return output


def kernels_in(path):
    pack = Pack(path)
    return {key: pack.get("kernels", key) for key in pack.keys("kernels")}


def test_the_example_becomes_a_pack_and_a_second_build_compiles_nothing(tmp_path):
    first = tools.torchext("build", tools.EXAMPLE, *ARCH, "-o", "example.pack", cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    assert first.stdout.split()[:4] == ["kernel", "configs", "gfx90a", "gfx942"]
    assert "code generator:" in first.stdout
    assert "example.pack (" in first.stdout
    second = tools.document("build", tools.EXAMPLE, *ARCH, cwd=tmp_path)
    assert second["built"] == 0
    assert second["cached"] == sum(Pack(tmp_path / "example.pack").manifest.slices.values()) > 0


def test_the_pack_is_the_same_whatever_the_directory_or_the_jobs(recipes, reference, tmp_path):
    build(recipes, tmp_path / "other.pack", "-j", "3", env={"HOME": str(tmp_path), "PYTHONHASHSEED": "7"})
    assert (tmp_path / "other.pack").read_bytes() == reference.read_bytes()


def test_shards_merge_into_the_whole(recipes, reference, tmp_path):
    shards = [tmp_path / f"{index}.pack" for index in range(2)]
    no_compiler = {"CC": "false"}
    reports = [build(recipes, path, "--shard", f"{i}/2", env=no_compiler) for i, path in enumerate(shards)]
    assert sum(report["built"] for report in reports) == 12
    assert any("each node will need a C compiler" in note for report in reports for note in report["notes"])
    assert main(["verify", str(shards[0])]) == 1
    assert main(["pack", "merge", *map(str, shards), "-o", str(tmp_path / "merged.pack")]) == 0
    assert main(["verify", str(tmp_path / "merged.pack")]) == 0
    assert kernels_in(tmp_path / "merged.pack") == kernels_in(reference)


def test_a_pack_gets_another_target_and_keeps_its_own(reference, tmp_path):
    report = tools.document("build", reference, "--arch", "mi355x", "-o", tmp_path / "more.pack")
    assert report["built"] == 6
    assert Pack(tmp_path / "more.pack").manifest.profiles == ("mi250", "mi300x", "mi355x")
    for key, data in kernels_in(tmp_path / "more.pack").items():
        assert Bundle.from_bytes(data).only(["gfx90a", "gfx942"]).to_bytes() == kernels_in(reference)[key]


def test_a_kernel_without_a_recipe_is_kept_and_reported(reference, tmp_path):
    cache, pack = Cache(tmp_path / "recorded"), Pack(reference)
    for index, (key, data) in enumerate(kernels_in(reference).items()):
        cache.put("kernels", key, data)
        if index:
            cache.put(RECIPES, key, pack.get(RECIPES, key))
    report = build(cache.path, tmp_path / "job.pack", env={"CC": "false"})
    assert any(note.startswith("1 kernel(s) have no recipe") for note in report["notes"])
    assert kernels_in(tmp_path / "job.pack") == kernels_in(reference)


def test_an_interrupted_build_leaves_no_pack_and_resumes(recipes, reference, tmp_path):
    cache, output = Cache(tmp_path / "job.pack.cache"), tmp_path / "job.pack"
    command = [
        sys.executable,
        "-m",
        "torchext",
        "build",
        recipes,
        *ARCH,
        "-o",
        output,
        "-j1",
        "--codegen=triton",
    ]
    process = subprocess.Popen(command, env={**os.environ, "TORCHEXT_CACHE_DIR": str(cache.path)})
    while not list(cache.keys("kernels")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert (process.wait(), output.exists()) == (130, False)
    assert build(recipes, output)["cached"] >= 2
    assert kernels_in(output) == kernels_in(reference)


@pytest.mark.clang
def test_an_existing_output_survives_a_failed_build(recipes, reference, tmp_path):
    clang = tools.faulty_toolchain(tmp_path / "bin", clang='case "$*" in *gfx950*) kill -SEGV $$;; esac')
    clang.with_name("broken").touch()
    (output := tmp_path / "out" / "job.pack").parent.mkdir()
    output.write_bytes(reference.read_bytes())
    arguments = ["build", recipes, "--arch", "mi355x", "-o", output, "--codegen", "clang"]
    done = tools.torchext(*arguments, env={"TORCHEXT_CLANG": str(clang)})
    assert done.returncode == 1
    assert "error: scale could not be built for gfx950" in done.stderr
    assert "killed by signal 11" in done.stderr
    assert output.read_bytes() == reference.read_bytes()
    assert os.listdir(output.parent) == ["job.pack"]


@pytest.mark.parametrize(
    ("arguments", "env", "code", "wording"),
    [
        ([tools.EXAMPLE, "--arch", "mi30x"], {}, 2, "did you mean mi300x?"),
        ([tools.EXAMPLE, "--arch", ""], {}, 2, "empty"),
        ([tools.EXAMPLE, "--shard", "2/2"], {}, 2, "from 0 to N-1"),
        ([tools.EXAMPLE, "-j", "0"], {}, 2, "at least 1"),
        ([tools.EXAMPLE, "--lds", "4"], {}, 2, "for .ll sources"),
        (["absent.pack"], {}, 2, "there is no file or directory absent.pack"),
        (["."], {}, 1, "holds no recipe"),
        ([tools.EXAMPLE, "--codegen", "clang"], {"TORCHEXT_CLANG": "absent"}, 3, "cannot be started"),
        ([tools.EXAMPLE], {"TORCHEXT_CLANG": "false"}, 3, "exited with status 1"),
    ],
)
def test_a_mistake_gives_a_short_error_and_no_pack(
    arguments, env, code, wording, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(["build", *arguments, "-o", "out.pack", "--json"]) == code
    printed = capsys.readouterr()
    assert wording in printed.err
    assert len(printed.err.splitlines()) <= 5
    assert json.loads(printed.out)["error"]["message"] in printed.err
    assert os.listdir(tmp_path) == []


def test_without_triton_the_error_says_what_to_install():
    program = "import sys; sys.modules['triton'] = None; from torchext.cli.main import main; sys.exit(main())"
    done = tools.python("-c", program, "build", tools.EXAMPLE)
    assert (done.returncode, "pip install triton" in done.stderr) == (3, True)


def test_a_source_after_the_dashes_is_told_where_it_goes(capsys):
    assert main(["build", "--arch", "mi300x", "--", "model.py:make"]) == 3
    assert "A SOURCE or a PACK goes before --" in capsys.readouterr().err
