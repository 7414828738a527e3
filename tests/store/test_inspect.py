import os
from dataclasses import replace

import pytest

from support.stores import cli, flip, kernel, key, make_pack, snapshot
from torchext import settings
from torchext.bundle import Bundle
from torchext.cli.main import main


def test_a_pack_a_cache_and_a_cached_file_show_the_same_slices(tmp_path, cache, capsys):
    cache.put("kernels", key("a"), kernel("a", "gfx90a", "gfx942"))
    paths = [make_pack(tmp_path / "p", ["a"]), cache.path, cache.main.file("kernels", key("a"))]
    os.utime(paths[2], (0, 0))
    before = snapshot(cache.path)
    reports = [cli(capsys, "inspect", path)[1] for path in paths]
    assert [report["type"] for report in reports] == ["pack", "cache", "bundle"]
    first, *others = (report["kernels"][0]["slices"] for report in reports)
    assert others == [first, first]
    assert [(each["target"], each["wave_size"], each["spills"]) for each in first] == [
        ("gfx90a", 64, 0),
        ("gfx942", 64, 0),
    ]
    assert all(each["vgprs"] and each["sgprs"] for each in first)
    assert snapshot(cache.path) == before


def test_lds_counts_what_the_launch_adds(tmp_path, capsys):
    bundle = Bundle.from_bytes(kernel("a", "gfx942"))
    greedy = replace(bundle.slices[0], launch=replace(bundle.slices[0].launch, lds=100_000))
    (tmp_path / "a.hipfb").write_bytes(replace(bundle, slices=(greedy,)).to_bytes())
    (shown,) = cli(capsys, "inspect", tmp_path / "a.hipfb")[1]["kernels"][0]["slices"]
    assert (shown["lds"], shown["occupancy"]) == (100_000, 0)


def test_extract_writes_the_chosen_code_objects(tmp_path, capsys):
    path, out = make_pack(tmp_path / "p", ["softmax", "gelu"]), tmp_path / "out"
    assert cli(capsys, "inspect", path, "--kernel", "soft*", "--arch", "mi300x", "--extract", out)[0] == 0
    code = Bundle.from_bytes(kernel("softmax", "gfx942")).slices[0].code
    assert {file.name: file.read_bytes() for file in out.iterdir()} == {
        f"{key('softmax')}.gfx942.hsaco": code
    }


def test_names_from_a_pack_stay_text_and_are_never_paths(tmp_path, capsys):
    rejected = Bundle("r", (), (), {"gfx942": {"message": "no\nerror: forged \x1b[2J"}})
    more = [("kernels", key("r"), rejected.to_bytes())]
    path = make_pack(tmp_path / "p", ["../../up\x1b[2J\r"], more=more)
    assert main(["inspect", str(path), "--extract", str(tmp_path / "out")]) == 0
    text = capsys.readouterr().out
    assert "../../up\\x1b[2J\\r" in text
    assert "does not compile for gfx942: no error: forged \\x1b" in text
    assert sorted(os.listdir(tmp_path)) == ["out", "p"]
    assert len(os.listdir(tmp_path / "out")) == 2


def test_damage_is_listed_beside_what_is_sound(cache, capsys):
    for name in "ab":
        cache.put("kernels", key(name), kernel(name, "gfx942"))
    flip(cache.main.file("kernels", key("a")), 5000)
    code, report = cli(capsys, "inspect", cache.path)
    assert (code, report["damaged"]) == (1, [f"kernels/{key('a')}"])
    assert [each["name"] for each in report["kernels"]] == ["b"]


@pytest.mark.parametrize("name", ["absent", "cut.hipfb", "model.py", "."])
def test_anything_else_is_an_error_that_names_it(tmp_path, capsys, name):
    (tmp_path / "cut.hipfb").write_bytes(kernel("a", "gfx942")[:5000])
    (tmp_path / "model.py").write_text("import torch")
    code, report = cli(capsys, "inspect", tmp_path / name)
    assert code == 1
    assert str(tmp_path / name) in report["error"]["message"]


@pytest.mark.clang
def test_asm_shows_each_slices_instructions(tmp_path, capsys):
    slices = cli(capsys, "inspect", make_pack(tmp_path / "p", ["a"]), "--asm")[1]["kernels"][0]["slices"]
    assert ["s_endpgm" in each["asm"] for each in slices] == [True, True]


def test_asm_without_a_disassembler_says_what_to_install(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(settings.CLANG, str(tmp_path / "clang"))
    code, report = cli(capsys, "inspect", make_pack(tmp_path / "p"), "--asm")
    assert (code, "llvm-objdump" in report["error"]["message"]) == (3, True)
