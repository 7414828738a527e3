import json
import re
import shutil
import sys
import textwrap
from dataclasses import replace

import pytest

import torchext
from support import tools
from torchext import settings
from torchext.cli.main import main
from torchext.store import open_pack
from torchext.targets import PROFILES, Software, write_profile

MODELS = """
    import torch

    def small():
        return torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False), torch.nn.Tanh()), (torch.ones(4, 32),)

    def other():
        return torch.nn.Softmax(-1), (torch.ones(4, 32),)

    class Block(torch.nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    def regional(backend="multiarch"):
        torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(4, device="cuda"))
        model = torch.nn.Sequential(Block(*small()[0]), Block(*small()[0]))
        for block in model:
            block.compile(backend=backend)
        return model, torch.ones(4, 32)

    def stock():
        return regional("inductor")

    def own():
        return regional(torch._dynamo.lookup_backend("inductor"))

    def compiled():
        return torch.compile(small()[0], backend="multiarch", mode="reduce-overhead"), torch.ones(4, 32)

    def on_the_cpu():
        return (lambda x, host: (x.sin(), host + 1)), (torch.ones(4, device="cuda"), torch.ones(2))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verify")
    models, pack = directory / "models.py", directory / "small.pack"
    models.write_text(textwrap.dedent(MODELS))
    torchext.prebuild(f"{models}:small", "mi250,mi300x", pack, codegen="triton")
    return str(pack), str(models)


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = main(["verify", *map(str, arguments)])
        output = capsys.readouterr()
        return status, json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def test_pack_starts_its_model_on_each_of_its_gpus_after_both_have_moved(
    built, verify, tmp_path, monkeypatch
):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    pack, models = shutil.copy(built[0], tmp_path), shutil.copy(built[1], tmp_path / "renamed.py")
    status, report = verify(pack, f"{models}:small", "--json")
    assert (status, report["ok"], report["gpu"]) == (0, True, "virtual")
    assert report["builds"] == report["manifest"]["builds"]
    assert {start["profile"] for start in report["starts"]} == {"mi250", "mi300x"}
    for start in report["starts"]:
        assert (start["graph_hits"], start["builds"], start["details"]) == (1, 0, [])
        assert start["hits"] > 0
    assert not any(temporary.iterdir())


@pytest.mark.slow
def test_another_model_fails_even_if_the_local_cache_has_it(built, verify):
    pack, models = built
    torchext.prebuild(f"{models}:other", "mi250", codegen="triton")
    assert any(settings.cache_dir().rglob("*.hipfb"))
    status, text = verify(pack, f"{models}:other", "--arch", "mi250")
    assert status == 1
    assert "other model" in text
    assert "from the code that this job runs: torchext build --like PACK -o NEW" in text
    assert re.search(r"and \d+ more misses, which --json lists\nmi250: hint: ", text)
    assert "would compile on mi250" in text
    assert "The GPU was virtual" in text


def test_another_dtype_fails(built, verify):
    pack, models = built
    status, text = verify(pack, f"{models}:small", "--arch", "mi250", "--dtype", "float16")
    assert status == 1
    assert "other dtype" in text
    assert "is float16 here, and was float32" in text


def test_another_gpu_fails_and_the_others_pass(built, verify):
    pack, models = built
    status, report = verify(pack, f"{models}:small", "--arch", "mi300x,mi300a", "--arch", "mi355x", "--json")
    assert status == 1
    found = {start["profile"]: (start["graph_misses"], list(start["misses"])) for start in report["starts"]}
    assert found["mi300x"] == ({}, [])
    assert found["mi300a"] == ({"other GPU": 1}, [])
    assert found["mi355x"][0] == {"other GPU": 1}
    assert found["mi355x"][1]


def test_plain_verify_checks_the_profiles_and_runs_nothing(built, verify, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert verify(built[0])[0] == 0
    status, text = verify(built[0], "--arch", "mi355x")
    assert status == 1
    assert "not for mi355x" in text


def test_node_with_another_torch_fails(built, verify, tmp_path):
    write_profile(replace(PROFILES["mi300x"], software=Software(torch="2.99+rocm9")), tmp_path / "node.json")
    status, text = verify(built[0], "--arch", tmp_path / "node.json")
    assert status == 1
    assert "2.99+rocm9" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--arch", "mi3000x"], "did you mean mi300x"),
        (["--train"], "need a SOURCE"),
        (["absent.py:make"], "there is no file"),
    ],
)
def test_bad_usage_is_refused_before_any_work(built, verify, arguments, words):
    status, text = verify(built[0], *arguments)
    assert status == 2
    assert words in text


def test_damaged_pack_fails(built, verify, tmp_path):
    with open(built[0], "rb") as sound:
        data = bytearray(sound.read())
    data[200] ^= 1
    (tmp_path / "bad.pack").write_bytes(data)
    assert verify(tmp_path / "bad.pack", f"{built[1]}:small")[0] == 1


@pytest.mark.slow
def test_a_source_that_compiles_its_blocks_gives_their_graphs_and_another_backends_fail(
    built, verify, tmp_path
):
    pack = shutil.copy(built[0], tmp_path)
    # The block is the small model, whose graph the pack has. The other graph is the factory's own.
    status, report = verify(pack, f"{built[1]}:regional", "--arch", "mi250", "--json")
    assert (status, report["starts"][0]["graph_hits"], report["starts"][0]["graph_misses"]) == (
        1,
        1,
        {"other model": 1},
    )
    assert torchext.prebuild(f"{built[1]}:regional", "mi250", pack, codegen="triton").graphs == 2
    assert verify(pack, f"{built[1]}:stock", "--arch", "mi250")[0] == 0
    status, text = verify(pack, f"{built[1]}:own", "--arch", "mi250")
    assert status == 1
    assert text.count("left to Inductor") == 2
    assert "hint: compile it with torch.compile's default backend" in text
    assert "missed kernel" not in text


@pytest.mark.slow
def test_a_model_that_its_factory_compiled_keeps_its_mode(built, verify):
    status, text = verify(built[0], f"{built[1]}:compiled", "--arch", "mi250")
    assert status == 1
    assert "build it with --mode reduce-overhead" in text


@pytest.mark.slow
def test_a_graphs_kernels_for_the_cpu_come_from_the_pack(built, verify, tmp_path):
    torchext.prebuild(f"{built[1]}:on_the_cpu", "mi250", tmp_path / "cpu.pack", codegen="triton")
    status, report = verify(tmp_path / "cpu.pack", f"{built[1]}:on_the_cpu", "--json")
    [start] = report["starts"]
    assert (status, start["graph_hits"], start["module_hits"]) == (0, 1, 1)


def test_a_gpu_that_was_added_from_the_packs_recipes_lacks_the_graphs(built, verify, tmp_path, capsys):
    pack = tmp_path / "more.pack"
    assert main(["build", built[0], "--arch", "mi355x", "--codegen", "triton", "-o", str(pack)]) == 0
    status, text = verify(pack)
    assert status == 1
    assert f"`torchext build {built[1]}:small --arch mi355x -o {pack}` adds them" in text
    assert verify(pack, "--arch", "mi250,mi300x")[0] == 0
    assert main(["pack", "thin", str(pack), "--arch", "mi355x", "-o", str(pack)]) == 0
    assert verify(pack)[0] == 1


def test_a_pack_lists_what_its_source_gave_each_profile(built):
    pack = open_pack(built[0])
    made = {each.profile: each for each in pack.manifest.origin.contributions}
    for profile in (PROFILES["mi250"], PROFILES["mi300x"]):
        [graph] = pack.keys(f"graphs/{profile.target}")
        assert (made[profile.identity].source, made[profile.identity].graphs) == (
            f"{built[1]}:small",
            graph[-16:],
        )
    assert {key[-16:] for key in pack.keys("kernels")} == {
        key for each in made.values() for key in each.kernels.split()
    }


@pytest.mark.slow
def test_the_gate_runs_under_another_hash_seed_and_then_under_the_one_that_is_set(tmp_path):
    program = "import os, torch; print('seed', seed := int(os.environ['PYTHONHASHSEED']))\n"
    program += "torch.compile(lambda x: x.sin() + seed)(torch.ones(8, device='cuda'))"
    (tmp_path / "job.py").write_text(program)
    command, how = ["--", sys.executable, "job.py"], {"env": {"PYTHONHASHSEED": "7"}, "cwd": tmp_path}
    tools.document("build", "--arch", "mi300x", "--codegen", "triton", "-o", "job.pack", *command, **how)
    [start] = tools.document("verify", "job.pack", "--log", "log", *command, **how)["starts"]
    assert (start["ok"], start["notes"]) == (True, [])
    assert re.findall(r"seed (\d+)", (tmp_path / "log").read_text()) == ["8", "7"]
