"""One command is built with no GPU, gated, tuned and started on the stand-in node."""

import json
import shutil
import sys

import pytest

from support import tools
from support.fake_hip import MI300X
from support.frames import needs_frames
from support.node import RocmNode
from torchext.store import Cache, open_pack

pytestmark = pytest.mark.slow
JOB = [sys.executable, tools.TESTS / "support/commands/everyday.py"]
FRAMES, TIMED = ["breaks", "blocks", "kernels", "numbered", "fsdp", "ddp", "drawn"], ["kernels", "products"]


def torchext(node, *arguments, **env):
    env |= {"TORCHEXT_CODEGEN": "triton", "XDG_STATE_HOME": node.directory / "state"}
    return json.loads(node.torchext(*arguments, env=env).stdout)


def build(directory, pack, programs, **env):
    return torchext(
        RocmNode(directory, []), "build", "--json", "--arch=mi300x", "-o", pack, "--", *JOB, *programs, **env
    )


def start(directory, pack, flags, programs, device=0, **env):
    node = RocmNode(directory, [MI300X] * 4)
    done = torchext(
        node, "run", "--json", "--no-log", "--pack", pack, *flags, "--", *JOB, *programs, DEVICE=device, **env
    )
    return node, done


def is_padded(path):
    pack = open_pack(path)
    return any(b"constant_pad_nd" in pack.get("graphs/gfx942", key) for key in pack.keys("graphs/gfx942"))


@needs_frames
def test_frames_serve_another_device_and_the_gate_counts_them(tmp_path):
    built = build(tmp_path, pack := tmp_path / "job.pack", FRAMES)
    assert [each.partition(" ")[0] for each in built["traced"]] == ["unstorable"]
    [gated] = torchext(RocmNode(tmp_path, []), "verify", "--json", pack, "--", *JOB, *FRAMES)["starts"]
    assert (gated["frame_hits"], gated["frame_misses"]) == (built["frames"], {"cannot be stored": 1})

    node, done = start(tmp_path, pack, ["--strict", "--skip-tracing"], FRAMES, device=3)
    counts = done["stats"]
    assert (counts["details"], counts["frame_hits"]) == ([], built["frames"] - 2)
    assert ["index" in miss["detail"] for miss in counts["frame_details"]] == [True, True, False]
    assert {each.device for each in node.launches()} == {3}
    assert node.calls("hipGraphLaunch")
    assert counts["skippable_seconds"] == 0
    flags = ["--strict", "--skip-tracing"]
    node, _ = start(tmp_path, pack, flags, ["breaks"], UNIMPORTED="torch._inductor.ir")
    assert node.calls("hipEventElapsedTime")  # not even autotuning imports the compiler
    assert start(tmp_path, pack, ["--strict"], ["breaks"])[1]["stats"]["skippable_seconds"] > 0


def test_what_one_node_has_tuned_no_other_node_and_no_later_build_leaves_open(tmp_path):
    built = build(tmp_path, pack := tmp_path / "job.pack", TIMED)
    expected = {
        "the configs of double",
        "padding torch.float16 [2048, 2047] @ [2047, 2048]",
        "the templates of mm",
    }
    assert expected <= set(built["untimed"])
    first, done = start(tmp_path, pack, ["--tune"], TIMED)
    assert first.calls("hipEventElapsedTime")
    assert done["tuned"] == len([*open_pack(pack).keys("tuning/gfx942")]) > len(expected)

    # A build with no graph to take must make the tuned ones from the results alone.
    results = RocmNode(tmp_path, []).cache
    with_results = open_pack(pack)
    for key in with_results.keys("tuning/gfx942"):
        Cache(results).put("tuning/gfx942", key, with_results.get("tuning/gfx942", key))
    later = build(tmp_path, tmp_path / "later.pack", TIMED, TORCHEXT_PACKS=results)
    assert (later["untimed"], later["graphs"]) == ([], 3)
    assert build(tmp_path, shutil.copy(pack, tmp_path / "again.pack"), TIMED)["untimed"] == []

    # Here every timing is the same, so padding has lost. Had it won, a build would pad.
    for key in with_results.keys("tuning/gfx942"):
        if with_results.get("tuning/gfx942", key) == b"false":
            Cache(results).put("tuning/gfx942", key, b"true")
    build(tmp_path, padded := tmp_path / "padded.pack", TIMED, TORCHEXT_PACKS=results)
    assert [is_padded(each) for each in (pack, padded)] == [False, True]

    for each, flags in ((pack, ["--skip-tracing"]), (tmp_path / "later.pack", [])):
        second, done = start(tmp_path, each, ["--strict", *flags], TIMED, device=2)
        assert (done["stats"]["details"], done["stats"]["graph_hits"]) == ([], 3)
        assert second.calls("hipEventElapsedTime") == []
        assert len(second.launches()) < 10


@needs_frames
def test_the_order_of_imports_does_not_matter(tmp_path):
    text = "import torch._inductor.config; torch.compile(lambda x: x.sin())(torch.randn(8, device='cuda'))"
    job, pack = ["--", sys.executable, "-c", text], tmp_path / "job.pack"
    built = torchext(RocmNode(tmp_path, []), "build", "--json", "--arch=mi300x", "-o", pack, *job)
    [gated] = torchext(RocmNode(tmp_path, []), "verify", "--json", pack, *job)["starts"]
    flags = ["--json", "--no-log", "--strict", "--skip-tracing"]
    started = torchext(RocmNode(tmp_path, [MI300X]), "run", "--pack", pack, *flags, *job)["stats"]
    assert (built["frames"], gated["frame_hits"], started["frame_hits"]) == (1, 1, 1)
