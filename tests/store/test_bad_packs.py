import hashlib
import json
import os
import resource
import zipfile
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.stores import BUILDS, cli, contents, flip, in_processes, key, make_pack
from torchext.errors import PackError
from torchext.store import Manifest, Pack, layout, write_pack
from torchext.store.layout import Member, Record
from torchext.store.manifest import Origin
from torchext.store.verification import verify_pack


def refusal(path):
    """Why the pack fails, found by a process that may grow by only 64 MiB."""

    def check(_):
        with open("/proc/self/statm") as statm:
            limit = int(statm.read().split()[0]) * resource.getpagesize() + (64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(PackError) as raised:
            verify_pack(Pack(path))
        return str(raised.value)

    return in_processes(1, check)[0]


def forge(path, members=(), *, edit_manifest=lambda document: document, edit_records=lambda records: records):
    """A pack whose checksums all hold, whatever it says."""
    with open(path, "wb") as file:
        records = []
        for member in members:
            records.append(Record.of(member, file.tell()))
            file.write(records[-1].place.local_header() + member.stored)
        index = b"".join(record.to_bytes() for record in edit_records(records))
        entries, size = {"helpers": len(records)}, sum(member.size for member in members)
        manifest = Manifest(Origin(BUILDS), entries, {}, {}, size, hashlib.sha256(index).hexdigest())
        document = edit_manifest(manifest.to_json())
        text = document if isinstance(document, bytes) else json.dumps(document).encode()
        file.writelines(layout.ending(index, text, entries, file.tell()))
    return path


@pytest.fixture
def small(tmp_path):
    entries = [("helpers", key("a"), b"first"), ("recipes", key("a"), b"second")]
    write_pack(tmp_path / "p", entries, software=BUILDS, profiles=["mi250"])
    return tmp_path / "p"


@pytest.fixture(scope="module")
def bomb():
    """A gibibyte of zeros, deflated."""
    deflater = zlib.compressobj(wbits=-15)
    block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return block * 1024 + deflater.flush()


def test_a_forged_pack_is_sound_until_it_is_made_otherwise(tmp_path):
    assert verify_pack(Pack(forge(tmp_path / "p", [Member.of("helpers", key("a"), b"data")]))).ok


def test_no_altered_byte_passes_the_check_or_is_served(small):
    sound = contents(Pack(small))
    for offset in range(small.stat().st_size):
        flip(small, offset)
        with pytest.raises(PackError):
            pack = Pack(small)
            assert all(data in (sound[name], None) for name, data in contents(pack).items())
            verify_pack(pack)
        flip(small, offset)


def test_a_pack_cut_anywhere_says_so(small):
    for size in reversed(range(1, small.stat().st_size)):
        os.truncate(small, size)
        with pytest.raises(PackError, match="cut short"):
            Pack(small)


def test_a_pack_cut_under_a_running_job_gives_misses(small):
    pack = Pack(small)
    os.truncate(small, 10)
    assert (set(contents(pack).values()), len(pack.damaged)) == ({None}, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data + b"\n", "more were added"),
        (lambda data: b"\n" + data, "checksum"),
        (lambda data: data.replace(b"\n", b"\r\n"), "checksum"),
        (lambda data: data.replace(b'"7.2"', b'"7.3"'), "manifest fails its checksum"),
        (lambda data: data.replace(b"torchext-pack 1", b"torchext-pack 2"), "format 2.*\n.*upgrade"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: zlib.compress(data), "not a ZIP"),
    ],
)
def test_a_mangled_pack_is_refused_with_its_cause(small, change, cause):
    small.write_bytes(change(small.read_bytes()))
    with pytest.raises(PackError, match=cause):
        Pack(small)


def test_a_pack_zipped_again_is_refused(small, tmp_path):
    with zipfile.ZipFile(small) as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "zipped it again" in refusal(tmp_path / "new")


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "kernels/..\\..\\escaped", "../\x1b[2J"])
@pytest.mark.parametrize("mode", ["a", "w"], ids=["added", "alone"])
def test_a_member_that_escapes_the_folder_is_named_and_never_written(small, tmp_path, capsys, name, mode):
    with zipfile.ZipFile(small, mode) as zipped:
        zipped.writestr(name, b"data")
    code, report = cli(capsys, "inspect", small, "--extract", tmp_path / "out/deep")
    assert (code, report["error"]["evidence"]) == (1, [f"its member {name!r} would escape the folder"])
    assert os.listdir(tmp_path) == ["p"]


@pytest.mark.parametrize(("claimed", "cause"), [(1000, "beyond its stated 1,000"), (1 << 30, "the limit is")])
def test_a_member_that_expands_without_bound_is_refused(tmp_path, bomb, claimed, cause):
    path = forge(tmp_path / "p", [Member("helpers", key("a"), bomb, claimed, 0)])
    assert cause in refusal(path)
    assert Pack(path).get("helpers", key("a")) is None


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"entries": {"helpers": 10**12}}, "the limit is 1,000,000"),
        ({"entries": {"helpers": -1}}, "malformed"),
        ({"entries": {"../up": 1}}, "not a kind"),
        ({"expanded_bytes": 1 << 50}, "the limit is"),
        ({"expanded_bytes": 1}, "beyond the size that its manifest states"),
        ({"slices": {"gfx950": 7}}, "other slices than its manifest counts"),
        ({"format": 2}, "another format"),
        ({"padding": " " * (5 << 20)}, "the limit is 4,194,304"),
    ],
)
def test_a_manifest_that_lies_is_refused(tmp_path, edit, cause):
    members = [Member.of("helpers", key("a"), b"data")]
    assert cause in refusal(forge(tmp_path / "p", members, edit_manifest=lambda old: {**old, **edit}))


@pytest.mark.parametrize("text", [b"[" * 100_000, b"\xff", b"[]", b"null", b"{}"], ids=range(5))
def test_a_manifest_that_is_no_manifest_is_refused(tmp_path, text):
    assert "malformed" in refusal(forge(tmp_path / "p", edit_manifest=lambda old: text))


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "helpers"]), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(st.sampled_from(sorted(Manifest(Origin(BUILDS)).to_json())), VALUES)
def test_any_value_in_a_manifest_is_read_or_refused(field, value):
    try:
        manifest = Manifest.from_bytes(
            json.dumps({**Manifest(Origin(BUILDS)).to_json(), field: value}).encode()
        )
    except ValueError:
        return
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


@pytest.mark.parametrize(
    "edit",
    [
        lambda records: records[:1] * 2,
        lambda records: records[::-1],
        lambda records: [records[0], records[1]._replace(place=records[1].place._replace(offset=2**63))],
    ],
)
def test_overlapping_or_misplaced_members_are_refused(tmp_path, edit):
    members = [Member.of("helpers", digit * 64, b"data") for digit in "12"]
    path = forge(tmp_path / "p", members, edit_records=edit)
    assert "overlaps another member, or is out of order" in refusal(path)
    assert set(contents(Pack(path)).values()) <= {b"data", None}


@pytest.mark.parametrize("action", [["merge"], ["thin", "--arch", "gfx942"], ["pull"]])
def test_damage_is_not_carried_into_a_new_pack(tmp_path, capsys, action):
    path = make_pack(tmp_path / "p")
    flip(path, next(Pack(path).records()).place.data_offset)
    code, report = cli(capsys, "pack", action[0], path, *action[1:], "-o", tmp_path / "out")
    assert (code, os.listdir(tmp_path)) == (1, ["p"])
    assert "checksum does not match" in report["error"]["evidence"][0]
