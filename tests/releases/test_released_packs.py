"""The packs of released commits stay readable, and go on hitting. README.md says how each was made."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import torchext
from support import kernels
from support.corpus.case import float_modes
from support.fake_hip import MI300X
from support.node import RocmNode
from support.stores import contents
from torchext.cli.main import main
from torchext.store import Pack
from torchext.targets.installed import local_software

HERE = Path(__file__).parent
FIRST, SECOND, FLUSHING = (HERE / f"{name}.pack" for name in ("36182c0", "1c8aa20", "36182c0-flushing"))
JOB = ["--", sys.executable, HERE / "programs.py"]
TIMED = ["timed_by_inductor", "timed_by_triton", "timed_padding"]
OLD_MI300X = MI300X._replace(registers=65536)  # as ROCm 6.3 reports it


def has_their_builds():
    made, here = (
        replace(each, torch=each.torch.partition("+")[0])
        for each in (Pack(FIRST).manifest.software, local_software())
    )
    return not made.differences(here)


needs_their_builds = pytest.mark.skipif(
    not has_their_builds(), reason="needs the builds that the released packs were made with"
)


def document(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def start(node, pack, programs, *flags):
    """Under strict. It gives each program's hits of graphs and of kernels, and the whole job's counts."""
    env = {"XDG_STATE_HOME": node.directory / "state", "DEVICE": 1}
    done = node.torchext(
        "run", "--json", "--no-log", "--strict", "--pack", pack, *flags, *JOB, *programs, env=env
    )
    [outcomes] = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    for name, outcome in outcomes.items():
        assert (outcome["raised"], outcome["misses"], outcome["warnings"]) == (None, [], []), name
    hits = {name: (each["graphs"], each["kernels"] > 0) for name, each in outcomes.items()}
    return hits, json.loads(done.stdout)["stats"]


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (FIRST, {"graphs": 6, "helpers": 1, "kernels": 13, "recipes": 13, "tuning": 1}),
        (
            SECOND,
            {"frames": 5, "graphs": 7, "helpers": 1, "hints": 1, "kernels": 12, "recipes": 13, "tuning": 3},
        ),
    ],
    ids=["first", "second"],
)
def test_it_opens_whole_and_is_complete(capsys, pack, expected):
    kinds = [kind.partition("/")[0] for (kind, _), data in contents(Pack(pack)).items() if data is not None]
    assert {kind: kinds.count(kind) for kind in kinds} == expected
    verdict = document(capsys, "verify", pack)
    assert (verdict["profiles"], verdict["problems"]) == (["mi300x"], [])
    assert main(["inspect", str(pack)]) == 0
    shown = capsys.readouterr().out
    assert "inference, reduce-overhead: args[0] float32[8, 64], 1 float32 weight" in shown
    assert ("2 of call (programs.py:37)" in shown) == ("frames" in expected)


def test_a_merge_keeps_all_but_the_frames(capsys, tmp_path):
    document(capsys, "pack", "merge", FIRST, SECOND, "-o", merged := tmp_path / "merged.pack")
    both = contents(Pack(FIRST)) | contents(Pack(SECOND))
    assert contents(Pack(merged)).keys() == {name for name in both if name[0] != "frames/gfx942"}
    assert document(capsys, "verify", merged)["problems"] == []


@needs_their_builds
@pytest.mark.parametrize("gpu", [OLD_MI300X, MI300X], ids=["ROCm 6.3", "later"])
def test_the_first_starts_the_nodes_that_it_did_and_the_newer_ones(tmp_path, gpu):
    graphs = b"".join(data for (kind, _), data in contents(Pack(FIRST)).items() if kind == "graphs/gfx942")
    assert b"registers=65536" in graphs
    expected = {"mlp": (1, True), "convolution": (1, True), "own_kernel": (2, True)}
    if gpu == MI300X:  # it was recorded there, and its winner's key has that figure for registers
        expected["timed_by_inductor"] = (1, True)
    node = RocmNode(tmp_path, [gpu] * 2)
    assert start(node, FIRST, expected)[0] == expected
    assert node.calls("hipEventElapsedTime") == []


@needs_their_builds
def test_the_seconds_frames_miss_and_its_graphs_kernels_and_winners_hit(tmp_path):
    expected = {"mlp": (1, True), "own_kernel": (2, True), "lowered": (2, True)}
    expected |= {"timed_by_inductor": (1, True), "timed_by_triton": (0, True), "timed_padding": (1, True)}
    node = RocmNode(tmp_path, [MI300X] * 2)
    hits, stats = start(node, SECOND, expected, "--skip-tracing")
    assert (hits, stats["frame_hits"]) == (expected, 0)
    assert node.calls("hipEventElapsedTime") == []
    # A function's later misses are told against the frame that this node has since stored.
    firsts = {each["name"]: each["detail"] for each in reversed(stats["frame_details"])}
    assert {name.split()[0] for name in firsts} == {"inner", "call", "<lambda>"}
    assert all(detail.endswith("; build it again") for detail in firsts.values()), firsts


@pytest.mark.slow
@needs_their_builds
def test_building_the_second_again_takes_its_timings_and_gives_frames_that_hit(tmp_path):
    pack = shutil.copy(SECOND, tmp_path)
    env = {"XDG_STATE_HOME": tmp_path, "TORCHEXT_CODEGEN": "triton"}
    done = RocmNode(tmp_path, []).torchext(
        "build", "--json", "--arch=mi300x", "-o", pack, *JOB, *TIMED, env=env
    )
    built = json.loads(done.stdout)
    assert (built["graphs"], built["frames"], built["untimed"]) == (2, 2, [])
    assert start(RocmNode(tmp_path, [MI300X] * 2), pack, TIMED, "--skip-tracing")[1]["frame_hits"] == 2


@pytest.mark.clang
@needs_their_builds
def test_an_old_slice_that_flushes_is_a_miss_until_its_pack_is_built_again(monkeypatch, tmp_path):
    """The first release had clang flush denormals where Triton does not. Only those slices are misses."""
    pack = shutil.copy(FLUSHING, tmp_path)
    stock = float_modes(kernels.compile_for("gfx942", allow_flush_denorm=True).kernel)
    with torchext.enable([pack], strict=True):
        kernels.compile_for("gfx942", allow_flush_denorm=False)
        kernels.compile_for("gfx942", kernels.source(BLOCK=128), allow_flush_denorm=True)
    with torchext.enable([pack], strict=True), pytest.raises(torchext.StrictMiss, match="flushes") as miss:
        kernels.compile_for("gfx942", allow_flush_denorm=True)
    command = miss.value.hint.removeprefix("build it again: torchext ").replace("PACK", str(pack))
    assert main(command.split()) == 0
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path / "empty"))
    with torchext.enable([pack], strict=True):
        assert float_modes(kernels.compile_for("gfx942", allow_flush_denorm=True).kernel) == stock
