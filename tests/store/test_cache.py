import os
import pickle
import random
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.stores import contents, flip, kernel, key, make_pack, snapshot
from torchext import settings
from torchext.errors import PackError
from torchext.store import Cache, Store

KEY = key("a")


def test_entries_come_back_under_their_kind_and_key(cache):
    entries = {("kernels", KEY): b"one", ("graphs/gfx942", KEY): b"", ("helpers", key("b")): b"three"}
    for (kind, each), data in entries.items():
        cache.put(kind, each, data)
    assert contents(Cache(cache.path)) == entries
    assert cache.get("graphs/gfx90a", KEY) is None
    assert len(cache.damaged) == 0


@pytest.mark.parametrize("prefix", ["", "a", "ab", "ab0", KEY, "zz", "../", "A"])
def test_every_tier_lists_keys_by_prefix_in_order(cache, tmp_path, prefix):
    keys = sorted([KEY, *(f"{start}{key(n)}"[:64] for n in range(12) for start in ("", "a", "ab", "ab0"))])
    make_pack(tmp_path / "p", (), (), more=[("helpers", each, b"") for each in keys[:30]])
    for each in keys[20:]:
        cache.put("helpers", each, b"")
    store = Store.open(tmp_path / "p")
    for tier, held in ((store.packs[0], keys[:30]), (cache, keys[20:]), (store, keys)):
        assert list(tier.keys("helpers", prefix)) == [each for each in held if each.startswith(prefix)]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("kernels", "../" * 21 + "x"), ("kernels", KEY.upper()), ("kernels", KEY + "\n"), ("graphs/..", KEY)],
)
def test_nothing_but_a_kind_and_a_key_becomes_a_path(cache, kind, name):
    with pytest.raises(ValueError):
        cache.put(kind, name, b"")
    assert not cache.path.exists()


def test_any_flipped_bit_or_cut_is_a_counted_miss(cache):
    cache.put("kernels", KEY, b"machine code")
    path = cache.main.file("kernels", KEY)
    sound = path.read_bytes()
    for offset in range(len(sound)):
        for damage in (flip, os.truncate):
            path.write_bytes(sound)
            damage(path, offset)
            store = Store.open()
            assert store.get("kernels", KEY) is None
            assert store.was_damaged("kernels", KEY)


def _replace(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


def _misfile(path):
    other = Cache(path.parents[3])
    other.put("kernels", key("b"), b"another kernel")
    shutil.copy(other.main.file("kernels", key("b")), path)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "doubled": lambda path: path.write_bytes(path.read_bytes() * 2),
    "a terabyte long": lambda path: os.truncate(path, 1 << 40),
    "another key's": _misfile,
    "a directory": _replace(os.mkdir),
    "a pipe": _replace(os.mkfifo),
    "a link to itself": _replace(lambda path: path.symlink_to(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_counted_miss_and_can_be_rebuilt(cache, damage):
    cache.put("kernels", KEY, b"machine code")
    DAMAGE[damage](cache.main.file("kernels", KEY))
    assert (cache.get("kernels", KEY), len(cache.damaged)) == (None, 1)
    assert cache.update("kernels", KEY, lambda old: old or b"rebuilt") == b"rebuilt"
    assert Cache(cache.path).get("kernels", KEY) == b"rebuilt"


def test_a_cache_that_was_moved_or_deleted_goes_on(cache, tmp_path):
    cache.put("kernels", KEY, b"code")
    shutil.move(cache.path, tmp_path / "elsewhere é")
    assert Cache(tmp_path / "elsewhere é").get("kernels", KEY) == b"code"
    cache.put("kernels", KEY, b"again")
    assert (cache.get("kernels", KEY), cache.failed_writes) == (b"again", 0)


def test_a_hit_writes_nothing_and_imports_no_lock_or_remote_library(cache, tmp_path, temporary):
    cache.put("helpers", KEY, b"code")
    make_pack(tmp_path / "p")
    before = snapshot(cache.path), snapshot(temporary)
    script = f"""
import sys
before = set(sys.modules)
from torchext.store import Store
store = Store.open({str(tmp_path / "p")!r})
assert store.get("helpers", {KEY!r}) and store.get("kernels", {KEY!r})
print(*{{"filelock", "fsspec", "zipfile", "torch", "triton"}} & set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == []
    assert (snapshot(cache.path), snapshot(temporary)) == before


def test_the_default_directory_is_private_and_a_chosen_one_follows_the_umask(tmp_path, monkeypatch):
    monkeypatch.delenv(settings.CACHE_DIR)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    umask = os.umask(0o002)
    try:
        for store in (Store.open(), Store.open(cache_dir=tmp_path / "team")):
            store.cache.put("helpers", KEY, b"")
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "torchext").stat().st_mode) == 0o700
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "team").rglob("*")}
    assert modes == {0o775, 0o664}


def test_threads_lose_no_update(cache):
    def add(number):
        cache.update("helpers", KEY, lambda old: (old or b"") + bytes([number]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(64)))
    assert sorted(cache.get("helpers", KEY)) == list(range(64))


@pytest.mark.parametrize("error", [RuntimeError("the bundler crashed"), FileNotFoundError(2, "no bundler")])
def test_a_change_that_raises_leaves_the_entry_and_nothing_else(cache, error):
    def change(old):
        raise error

    cache.put("kernels", KEY, b"old")
    with pytest.raises(type(error)):
        cache.update("kernels", KEY, change)
    assert (cache.get("kernels", KEY), cache.failed_writes) == (b"old", 0)
    assert [path.name for path in cache.path.glob("v1/*/**/*") if path.is_file()] == [f"{KEY}.hipfb"]


def test_the_jobs_random_numbers_are_left_alone(cache):
    state = random.getstate()
    cache.update("helpers", KEY, lambda old: b"data")
    assert random.getstate() == state


def test_packs_come_first_then_shared_caches_then_the_cache(cache, tmp_path):
    make_pack(tmp_path / "p", (), (), more=[("helpers", KEY, b"pack")])
    Cache(tmp_path / "shared").put("helpers", KEY, b"shared")
    cache.put("helpers", KEY, b"own")
    store = pickle.loads(pickle.dumps(Store.open([tmp_path / "shared", tmp_path / "p"])))
    assert list(store.find("helpers", KEY)) == [b"pack", b"shared", b"own"]

    flip(tmp_path / "p", next(store.packs[0].records()).place.data_offset)
    assert (store.get("helpers", KEY), store.was_damaged("helpers", KEY)) == (b"shared", True)


def test_a_shared_cache_is_never_written_however_old_its_entries(tmp_path, temporary):
    writer = Cache(tmp_path / "shared")
    writer.put("helpers", KEY, b"shared")
    os.utime(writer.main.file("helpers", KEY), (0, 0))
    before = snapshot(tmp_path), snapshot(temporary)
    shared, _ = Store.open(writer.path).tiers
    assert shared.update("helpers", KEY, lambda old: old + b"!") == b"shared!"
    assert (snapshot(tmp_path), snapshot(temporary)) == before


@pytest.mark.parametrize("name", ["absent.pack", "junk.pack", "."])
def test_a_pack_that_cannot_be_opened_is_a_warning_unless_strict(tmp_path, caplog, name):
    (tmp_path / "junk.pack").write_text("junk")
    packs = [tmp_path / name, make_pack(tmp_path / "good.pack")]
    store = Store.open(packs)
    assert (len(store.packs), len(caplog.records)) == (1, 1)
    assert str(tmp_path / name) in caplog.text
    with pytest.raises(PackError):
        Store.open(packs, strict=True)


@pytest.mark.clang
def test_the_real_bundler_reads_a_cached_kernel(cache, tmp_path):
    from torchext.bundle import Bundle
    from torchext.compiler.toolchain import find_toolchain

    data = kernel("a", "gfx90a", "gfx942")
    cache.put("kernels", KEY, data)
    command = [
        find_toolchain().bundler,
        "--unbundle",
        "--type=o",
        f"--input={cache.main.file('kernels', KEY)}",
    ]
    target = "--targets=hipv4-amdgcn-amd-amdhsa--gfx942"
    subprocess.run([*command, target, f"--output={tmp_path / 'out'}"], check=True)
    assert (tmp_path / "out").read_bytes() == Bundle.from_bytes(data).select("gfx942").code
