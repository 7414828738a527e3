import errno
import fcntl
import hashlib
import json
import os
import shutil
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.stores import BUILDS, TIMEOUT, cli, contents, in_processes, kernel, key, make_pack, running
from torchext.bundle import Bundle
from torchext.errors import PackError, UsageError
from torchext.store import Pack, Store, archive, check_output, write_pack
from torchext.store.verification import verify_pack
from torchext.store.writing import merge_packs
from torchext.targets import PROFILES, parse_archs

OTHER_TRITON = replace(BUILDS, triton="3.9.0 (fedcba9876543210)")


def write(path, entries, **options):
    return write_pack(path, entries, **{"software": BUILDS, "profiles": ["mi250"], **options})


def problems(path, archs=None):
    return "\n".join(verify_pack(Pack(path), parse_archs(archs) if archs else ()).problems)


def test_a_pack_is_an_ordinary_zip_with_a_readable_manifest(tmp_path):
    pack = Pack(make_pack(tmp_path / "p"))
    with zipfile.ZipFile(pack.path) as zipped:
        assert zipped.testzip() is None
        assert zipped.read(f"kernels/{key('a')}.hipfb") == kernel("a", "gfx90a", "gfx942")
        assert json.loads(zipped.read(f"recipes/{key('b')}.json")) == {"name": "b"}
        manifest = json.loads(zipped.read("manifest.json"))
    assert (manifest["format"], manifest["builds"]["hip"]) == (1, "7.2")
    assert manifest["slices"] == {"gfx90a": 2, "gfx942": 2}
    assert sum(manifest["producers"].values()) == 4
    assert (pack.manifest.software, pack.manifest.profiles) == (BUILDS, ("mi250", "mi300x"))
    assert pack.sha256() == hashlib.sha256(pack.path.read_bytes()).hexdigest()
    assert [pack.get("kernels", digit * 64) for digit in "08f"] == [None] * 3


def test_other_tools_read_members_beyond_four_gibibytes(tmp_path):
    place = archive.Placement("far", archive.STORED, zipfile.crc32(b"data"), 4, 4, 5 << 30)
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(place.offset)
        file.write(place.local_header() + b"data" + place.central_header())
        file.write(archive.end_records(1, place.end, file.tell(), b""))
    with zipfile.ZipFile(tmp_path / "sparse") as zipped:
        assert zipped.read("far") == b"data"


def test_equal_entries_give_equal_files_in_any_order_and_by_any_route(tmp_path):
    entries = [(*name, data) for name, data in contents(Pack(make_pack(tmp_path / "p"))).items()]
    profiles = ["mi300x", "mi250"]
    write(tmp_path / "reversed", entries[::-1] + entries[:2], profiles=profiles)
    for part in (entries[::2], entries[1::2]):
        write(tmp_path / "extended", part, profiles=profiles, extend=True)
    for index in range(3):
        write(tmp_path / f"shard{index}", entries[index::3], profiles=profiles, shard=(index + 1, 3))
    merge_packs([tmp_path / f"shard{index}" for index in (2, 0, 1)], tmp_path / "merged")
    assert len({Pack(tmp_path / name).sha256() for name in ("p", "reversed", "extended", "merged")}) == 1


def test_adding_a_target_keeps_the_others_and_does_not_disturb_a_reader(tmp_path):
    path = make_pack(tmp_path / "p", targets=["gfx90a"])
    path.chmod(0o640)
    (tmp_path / "latest").symlink_to("p")
    reader = Pack(path)
    make_pack(tmp_path / "latest", ["a"], ["gfx950"], extend=True)
    assert reader.get("kernels", key("a")) == kernel("a", "gfx90a")
    assert Pack(path).get("kernels", key("a")) == kernel("a", "gfx90a", "gfx950")
    assert Pack(path).manifest.slices == {"gfx90a": 2, "gfx950": 1}
    assert (path.stat().st_mode & 0o777, sorted(os.listdir(tmp_path))) == (0o640, ["latest", "p"])


def test_builds_that_add_to_one_pack_at_once_lose_nothing(tmp_path):
    in_processes(6, lambda number: make_pack(tmp_path / "p", [f"k{number}"], extend=True))
    assert Pack(tmp_path / "p").manifest.entries["kernels"] == 6


def test_without_locks_one_of_two_additions_fails_and_the_other_stands(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)

    def overtaken():
        in_processes(1, lambda _: make_pack(tmp_path / "p", extend=True))
        yield "helpers", key(0), b""

    with pytest.raises(PackError, match="at the same time"):
        write(tmp_path / "p", overtaken(), extend=True)
    assert Pack(tmp_path / "p").manifest.entries["kernels"] == 2


def test_a_pack_survives_a_failed_or_killed_addition(tmp_path, monkeypatch):
    path = make_pack(tmp_path / "p")
    before = path.read_bytes()
    with pytest.raises(PackError, match="not a fat kernel"):
        write(path, [("kernels", key("z"), b"junk")], extend=True)
    assert os.listdir(tmp_path) == ["p"]

    def killed():
        monkeypatch.setattr(os, "fsync", lambda fd: os.kill(os.getpid(), signal.SIGKILL))
        make_pack(path, ["c"], extend=True)

    with running(killed) as child:
        child.join(TIMEOUT)
    assert (child.exitcode, path.read_bytes()) == (-signal.SIGKILL, before)
    make_pack(path, ["c"], extend=True)
    assert os.listdir(tmp_path) == ["p"]


def test_an_output_that_cannot_be_added_to_is_refused_beforehand_and_kept(tmp_path):
    (tmp_path / "model.py").write_text("precious")
    with pytest.raises(PackError, match="cannot add to"):
        check_output(tmp_path / "model.py", BUILDS)
    with pytest.raises(PackError, match="cannot add to"):
        write(tmp_path / "model.py", [], extend=True)
    with pytest.raises(PackError, match="cannot write"):
        check_output(tmp_path / "model.py/p", BUILDS)
    with pytest.raises(UsageError, match="not a file"):
        check_output(tmp_path, BUILDS)
    with pytest.raises(PackError, match=r"triton: 3\.8\.0 .* and 3\.9\.0"):
        check_output(make_pack(tmp_path / "p"), OTHER_TRITON)
    assert (tmp_path / "model.py").read_text() == "precious"

    (tmp_path / "mktemp").touch()
    assert write(tmp_path / "mktemp", [], extend=True).count == 0


def test_threads_and_forked_children_share_an_open_pack(tmp_path):
    entries = {key(number): os.urandom(number * 99) for number in range(50)}
    write(tmp_path / "p", [("helpers", *item) for item in entries.items()])
    pack = Pack(tmp_path / "p")

    def read(_):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda each: pack.get("helpers", each), entries)) == list(entries.values())

    assert in_processes(3, read) == [True] * 3


def test_a_stale_handle_on_a_pack_is_opened_again(tmp_path, monkeypatch):
    pack, pread, stale = Pack(make_pack(tmp_path / "p")), os.pread, []

    def first_handle_is_stale(fd, *where):
        stale[:] = stale or [fd]
        if fd in stale:
            raise OSError(errno.ESTALE, "stale")
        return pread(fd, *where)

    monkeypatch.setattr(os, "pread", first_handle_is_stale)
    assert pack.get("recipes", key("a")) == b'{"name": "a"}'
    pack.path.unlink()
    assert (pack.get("recipes", key("a")), len(pack.damaged)) == (None, 1)


def test_a_local_pack_can_be_pinned(tmp_path):
    path = make_pack(tmp_path / "my pack")
    digest = Pack(path).sha256()
    assert Store.open([f"{path}#sha256={digest.upper()}", path.as_uri()], strict=True).packs[1].path == path
    with pytest.raises(PackError, match=digest):
        Store.open(f"{path}#sha256={key('other')}", strict=True)
    with pytest.raises(UsageError, match="64 hex digits"):
        Store.open(f"{path}#sha256=", strict=True)


def test_merge_joins_slices_and_may_write_over_an_input(tmp_path, capsys):
    first = make_pack(tmp_path / "first", ["a", "b"], ["gfx90a"], more=[("helpers", key(0), b"old")])
    second = make_pack(tmp_path / "second", ["b"], ["gfx942"], more=[("helpers", key(0), b"new")])
    code, report = cli(capsys, "pack", "merge", first, second, "-o", first)
    merged = Pack(first)
    assert (code, report["sha256"]) == (0, merged.sha256())
    assert merged.get("kernels", key("a")) == kernel("a", "gfx90a")
    assert merged.get("kernels", key("b")) == kernel("b", "gfx90a", "gfx942")
    assert merged.get("helpers", key(0)) == b"new"


def test_merge_refuses_packs_of_different_builds(tmp_path, capsys):
    unknown = make_pack(tmp_path / "unknown", software=replace(BUILDS, triton=""))
    old, new = make_pack(tmp_path / "old"), make_pack(tmp_path / "new", software=OTHER_TRITON)
    code, report = cli(capsys, "pack", "merge", unknown, old, new, "-o", tmp_path / "out")
    assert (code, (tmp_path / "out").exists()) == (1, False)
    assert f"{old} and {new}" in report["error"]["message"]


def test_thin_drops_other_targets_and_keeps_recipes_and_rejections(tmp_path, capsys):
    rejected = Bundle("r", (), (), {"gfx90a": {"message": "no"}, "gfx942": {"message": "no"}})
    more = [("kernels", key("r"), rejected.to_bytes()), ("tuning/gfx90a", key(0), b"winner")]
    make_pack(tmp_path / "p", more=more)
    make_pack(tmp_path / "p", ["only"], ["gfx90a"], extend=True)
    assert cli(capsys, "pack", "thin", tmp_path / "p", "--arch", "MI300X", "-o", tmp_path / "thin")[0] == 0
    thin = Pack(tmp_path / "thin")
    assert thin.manifest.entries == {"graphs/gfx942": 1, "kernels": 3, "recipes": 3}
    assert thin.get("kernels", key("a")) == kernel("a", "gfx942")
    assert list(Bundle.from_bytes(thin.get("kernels", key("r"))).rejections) == ["gfx942"]
    assert problems(thin.path) == ""
    assert "built for mi300x, not for mi250" in problems(thin.path, "mi250")


@pytest.mark.parametrize("arch", ["gfx950", "mi300x,gfx950", "gfx492", ""])
def test_thinning_to_a_target_that_is_not_there_changes_nothing(tmp_path, capsys, arch):
    path = make_pack(tmp_path / "p")
    before = path.read_bytes()
    assert cli(capsys, "pack", "thin", path, "--arch", arch, "-o", path)[0] == 2
    assert path.read_bytes() == before


def test_a_kernel_that_one_target_never_runs_is_not_lacking(tmp_path):
    path = make_pack(tmp_path / "p", more=[("kernels", key("fp8"), kernel("fp8", "gfx942"))])
    verdict = verify_pack(Pack(path), parse_archs("mi210 mi325x"))
    assert verdict.ok
    assert "  gfx90a: 2 of 3 kernels" in verdict.lines()
    assert any("built for mi300x, not for its twin mi325x" in note for note in verdict.notes)


@pytest.mark.parametrize(("arch", "why"), [("gfx950", "not for mi355x"), ("mi300a", "gfx942 alone")])
def test_a_profile_that_was_never_asked_for_is_lacking(tmp_path, arch, why):
    assert why in problems(make_pack(tmp_path / "p"), arch)


def test_a_nodes_profile_with_another_triton_fails_the_check(tmp_path):
    node = replace(PROFILES["mi250"], software=OTHER_TRITON)
    assert "mi250 has 3.9.0" in problems(make_pack(tmp_path / "p"), node)


def test_a_missing_shard_fails_the_check(tmp_path):
    shards = [make_pack(tmp_path / f"s{index}", [f"k{index}"], shard=(index, 3)) for index in (1, 2, 3)]
    shutil.copy(shards[0], tmp_path / "again")
    merge_packs([shards[0], tmp_path / "again", shards[2]], tmp_path / "p")
    assert "only shard 1/3, 3/3" in problems(tmp_path / "p", "mi250")
    merge_packs([tmp_path / "p", shards[1]], tmp_path / "p")
    assert problems(tmp_path / "p") == ""


def test_a_slice_that_was_left_out_fails_the_check_until_it_is_added(tmp_path):
    path = tmp_path / "p"
    make_pack(path, ["a"], ["gfx90a"], profiles=["mi250", "mi300x"], lacking=[(key("a"), "gfx942")])
    assert (problems(path), problems(path, "mi250")) == ("a was left out for gfx942", "")
    make_pack(path, ["a"], ["gfx942"], extend=True)
    assert problems(path) == ""


def test_a_slice_with_another_targets_code_fails_the_check(tmp_path):
    bundle = Bundle.from_bytes(kernel("a", "gfx90a"))
    swapped = replace(bundle, slices=(replace(bundle.slices[0], target="gfx942"),))
    write(tmp_path / "p", [("kernels", key("a"), swapped.to_bytes())])
    assert "its code is for gfx90a" in problems(tmp_path / "p")
