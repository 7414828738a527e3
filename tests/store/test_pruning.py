import os
import threading
import time

import pytest

from support.stores import TIMEOUT, cli, in_processes, key, snapshot
from torchext.store import Cache, pruning

DAY = 86400
ENTRY = 1024  # with its trailer


def put(cache, name, days_ago, kind="kernels"):
    cache.put(kind, key(name), bytes(ENTRY - 40))
    os.utime(cache.main.file(kind, key(name)), (time.time() - days_ago * DAY,) * 2)


def held(cache, names, kind="kernels"):
    return [name for name in names if cache.main.file(kind, key(name)).exists()]


def test_the_least_recently_used_go_first_and_a_hit_is_a_use(cache, capsys):
    for age in range(1, 6):
        put(cache, age, age)
    assert cache.get("kernels", key(5))
    code, report = cli(capsys, "cache", "prune", "--max-size", "3K")
    assert (code, report["removed"]["entries"], report["kept"]["bytes"]) == (0, 2, 3 * ENTRY)
    assert held(cache, range(1, 6)) == [1, 2, 5]


@pytest.mark.parametrize("kept", [0, 1, 7, 10, 11])
def test_entries_of_one_age_are_pruned_only_as_far_as_needed(cache, kept):
    for name in range(10):
        put(cache, name, 0)
        os.utime(cache.main.file("kernels", key(name)), (5, 5))
    pruning.prune(cache.main, kept * ENTRY)
    assert len(held(cache, range(10))) == min(kept, 10)


def test_a_recipe_stays_as_long_as_its_kernel(cache):
    put(cache, "hot", 0)
    put(cache, "hot", 90, "recipes")
    put(cache, "cold", 9)
    put(cache, "cold", 9, "recipes")
    pruning.prune(cache.main, 3 * ENTRY)
    assert held(cache, ["hot", "cold"]) == held(cache, ["hot", "cold"], "recipes") == ["hot"]


def test_writers_keep_a_saved_limit_but_spare_what_running_jobs_use(cache, capsys):
    cache.seconds_for_pruning = TIMEOUT
    for name in range(8):
        put(cache, name, 3)
    assert cli(capsys, "cache", "prune", "--max-size", "8K", "--save")[1]["removed"]["entries"] == 0
    for name in range(8, 20):
        cache.put("kernels", key(name), bytes(ENTRY - 40))
    assert held(cache, range(20)) == list(range(8, 20))
    assert cli(capsys, "cache", "stats")[1]["limit"] == 8192


def test_a_writer_does_not_wait_for_a_slow_prune(cache, monkeypatch):
    written, pruned = threading.Event(), threading.Event()
    monkeypatch.setattr(pruning, "prune", lambda *args, **options: written.wait(TIMEOUT) and pruned.set())
    pruning.set_limit(cache.main, 1)
    cache.seconds_for_pruning = 0.01
    cache.put("kernels", key("a"), b"code")
    written.set()
    assert pruned.wait(1 + TIMEOUT / 10)


def test_commands_touch_only_what_is_ours(cache, capsys, tmp_path):
    put(cache, "a", 1)
    shard = cache.main.file("kernels", key("a")).parent
    (tmp_path / "precious").write_text("data")
    cache.main.file("kernels", shard.name + "0" * 62).symlink_to(tmp_path / "precious")
    (cache.path / "v1/locks").mkdir()
    foreign = [cache.path / "notes.txt", cache.path / f"{key('a')}.hipfb", shard / "notes.hipfb"]
    foreign += [shard / f"{key('a')}.hipfb.bak", shard / ".notes.0123456789abcdef.tmp"]
    foreign += [cache.path / "v1/locks/theirs.lock", tmp_path / "precious"]
    for path in foreign:
        path.write_text("data")
        os.utime(path, (0, 0))
    assert cli(capsys, "cache", "stats")[1]["entries"] == 2
    assert cli(capsys, "cache", "clear")[1]["removed"]["entries"] == 2
    assert cache.kinds() == []
    assert all(path.read_text() == "data" for path in foreign)


def test_leftovers_of_killed_processes_go_once_they_are_old(cache):
    put(cache, "a", 0)
    entry = cache.main.file("kernels", key("a"))
    old, young = (entry.with_name(f".{entry.name}.{digit * 16}.tmp") for digit in "01")
    for path in (old, young):
        path.write_bytes(b"half")
    os.utime(old, (0, 0))
    pruning.prune(cache.main, pruning.DEFAULT_LIMIT)
    assert set(entry.parent.iterdir()) == {young, entry}


def test_clearing_beside_running_jobs_costs_only_misses(cache):
    def work(number):
        for step in range(40):
            name, data = key(step % 5), b"%d" % (step % 5) * 999
            if number < 2:
                pruning.prune(cache.main, 0)
            else:
                assert cache.update("kernels", name, lambda old, data=data: old or data) == data
                assert cache.get("kernels", name) in (data, None)
        return len(cache.damaged), cache.failed_writes

    assert in_processes(5, work) == [(0, 0)] * 5


def test_the_overflow_is_counted_and_cleared(cache, capsys):
    (cache.path / "v1").mkdir(parents=True)
    (cache.path / "v1/kernels").touch()
    cache.put("kernels", key("a"), b"code")
    stats = cli(capsys, "cache", "stats")[1]
    assert (stats["entries"], bool(stats["overflow"])) == (1, True)
    cli(capsys, "cache", "clear")
    assert Cache(cache.path).get("kernels", key("a")) is None


@pytest.mark.parametrize("action", ["stats", "prune", "clear"])
def test_an_unused_cache_is_empty_and_a_mistyped_one_is_an_error(cache, capsys, tmp_path, action):
    assert cli(capsys, "cache", action)[0] == 0
    assert cli(capsys, "cache", action, tmp_path / "typo")[0] == 2
    assert not cache.path.exists()


@pytest.mark.parametrize("text", ["1.5G", "1.5g", "1.5 GiB", "1.5GB", "1536M", "1.5Gi", "1610612736B"])
def test_a_size_means_the_same_however_it_is_typed(capsys, text):
    cli(capsys, "cache", "prune", "--max-size", text, "--save")
    assert cli(capsys, "cache", "stats")[1]["limit"] == 3 << 29


@pytest.mark.parametrize("text", ["10", "", "-1G", "1,5G", "ten", "1X", "nan", "1e9"])
def test_an_unclear_size_removes_nothing(cache, capsys, text):
    put(cache, "a", 1)
    before = snapshot(cache.path)
    assert cli(capsys, "cache", "prune", f"--max-size={text}")[0] == 2
    assert snapshot(cache.path) == before
