"""Failures reported from clusters, with real processes, and real faults where a test can make them."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import filelock  # noqa: F401  (a child that has dropped its privileges may be unable to import it)
import platformdirs  # noqa: F401
import pytest

from support.stores import FORK, TIMEOUT, in_processes, key, running, snapshot
from torchext.store import Cache
from torchext.store.locks import Patience

KEY = key("a")
CODE = b"machine code" * 1000


@pytest.fixture
def builds():
    return FORK.Value("i", 0)


def get_or_build(cache, builds, seconds=0.05):
    if (data := cache.get("kernels", KEY)) is not None:
        return data
    with cache.lock(KEY):
        if (data := cache.get("kernels", KEY)) is not None:
            return data
        with builds.get_lock():
            builds.value += 1
        time.sleep(seconds)
        return cache.update("kernels", KEY, lambda old: CODE)


def fail(monkeypatch, owner, name, number, *, times=None, where=""):
    """Make a system call fail on paths that contain `where`. Returns the calls that did."""
    real, failed = getattr(owner, name), []

    def call(*args, **kwargs):
        if where in str(args[0]) and len(failed) != times:
            failed.append(args)
            raise OSError(number, os.strerror(number))
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)
    return failed


def holder(cache):
    """A process that holds the key's lock until it is killed."""
    held = FORK.Event()

    def hold():
        with cache.lock(KEY):
            held.set()
            time.sleep(3600)

    return running(hold), held


def test_eight_processes_build_one_kernel_once(cache, builds):
    assert in_processes(8, lambda _: get_or_build(cache, builds)) == [CODE] * 8
    assert builds.value == 1
    assert not any((cache.path / "v1/locks").iterdir())


def test_busy_clean_up_and_a_vanishing_read_cost_nothing(cache, builds, monkeypatch):
    def work(_):
        fail(monkeypatch, os, "unlink", errno.EBUSY)
        fail(monkeypatch, os, "open", errno.ENOENT, times=1, where=".hipfb")
        fail(monkeypatch, os, "replace", errno.EBUSY, times=1)
        return get_or_build(cache, builds), cache.failed_writes

    assert in_processes(8, work) == [(CODE, 0)] * 8
    assert builds.value == 1


def test_a_name_that_the_file_system_remembers_as_absent_is_looked_up_again(cache, monkeypatch):
    cache.put("kernels", KEY, CODE)
    real, opened = os.open, set()

    def with_a_negative_cache(path, *flags):
        if path.endswith(".hipfb") and os.path.dirname(path) not in opened:
            raise FileNotFoundError(errno.ENOENT, "remembered")
        opened.add(path)
        return real(path, *flags)

    monkeypatch.setattr(os, "open", with_a_negative_cache)
    assert cache.get("kernels", KEY) == CODE


@pytest.mark.parametrize("call", ["open", "pread"])
@pytest.mark.parametrize(("times", "built"), [(1, 0), (None, 1)], ids=["once", "always"])
def test_a_stale_handle_is_retried_and_then_a_miss(cache, builds, monkeypatch, call, times, built):
    cache.put("kernels", KEY, CODE)
    with monkeypatch.context() as patch:
        failed = fail(patch, os, call, errno.ESTALE, times=times)
        assert get_or_build(cache, builds, 0) == CODE
    assert failed
    assert (builds.value, len(cache.damaged)) == (built, built)


def test_a_hit_does_not_wait_for_the_lock_and_the_lock_file_may_be_deleted(cache, builds, caplog):
    caplog.set_level("INFO", "torchext")
    cache.put("kernels", KEY, CODE)
    with cache.lock(KEY):
        assert in_processes(2, lambda _: get_or_build(cache, builds)) == [CODE] * 2
        shutil.rmtree(cache.path / "v1")
        assert in_processes(4, lambda _: get_or_build(cache, builds)) == [CODE] * 4
    assert (builds.value, caplog.text) == (1, "")


@pytest.mark.parametrize(
    ("number", "action"),
    [(errno.ENOSYS, "ignore"), (errno.ENOSYS, "error"), (errno.ENOLCK, "error"), (None, "error")],
)
def test_no_update_is_lost_where_flock_fails_or_always_succeeds(cache, builds, monkeypatch, number, action):
    def work(worker):
        warnings.simplefilter(action)
        if number:
            fail(monkeypatch, fcntl, "flock", number)
        else:
            monkeypatch.setattr(fcntl, "flock", lambda *args: None)
        for step in range(10):
            cache.update("helpers", KEY, lambda old, mark=worker * 10 + step: (old or b"") + bytes([mark]))
        with cache.try_lock(f"background {worker}") as chosen:
            return get_or_build(cache, builds), chosen

    assert in_processes(6, work) == [(CODE, True)] * 6
    assert sorted(cache.get("helpers", KEY)) == list(range(60))
    assert cache.get("kernels", KEY) == CODE


def test_a_killed_holder_frees_the_lock_at_once(cache, builds):
    cache.patience = Patience(silent=3600, total=3600)
    process, held = holder(cache)
    with process:
        assert held.wait(TIMEOUT)
        with cache.try_lock(KEY) as chosen:
            assert not chosen
    assert in_processes(4, lambda _: get_or_build(cache, builds)) == [CODE] * 4
    assert builds.value == 1


def test_waiters_pass_a_suspended_holder_although_its_pid_is_alive(cache, builds):
    cache.patience = Patience(silent=1, total=3600)
    process, held = holder(cache)
    with process as child:
        assert held.wait(TIMEOUT)
        os.kill(child.pid, signal.SIGSTOP)
        assert in_processes(4, lambda _: get_or_build(cache, builds)) == [CODE] * 4
        assert child.is_alive()
    assert builds.value < 4  # the waiters still share the work


def test_a_live_holder_is_waited_for_but_not_for_ever(cache, builds, caplog):
    caplog.set_level("INFO", "torchext")
    cache.patience = Patience(silent=2, total=3)
    process, held = holder(cache)
    with process:
        assert held.wait(TIMEOUT)
        assert get_or_build(cache, builds, 0) == CODE
    assert "no longer waiting" in caplog.text  # had the holder seemed silent, the lock would have been won


def test_background_work_is_not_barred_for_ever_by_a_suspended_holder(cache):
    process, held = holder(cache)
    with process as child:
        assert held.wait(TIMEOUT)
        os.kill(child.pid, signal.SIGSTOP)
        os.utime(next((cache.path / "v1/locks").iterdir()), (0, 0))
        with cache.try_lock(KEY) as chosen:
            assert chosen


def test_a_writer_that_resumes_does_not_undo_what_others_wrote(cache, monkeypatch):
    cache.update_patience = Patience(silent=0.2, total=0.5)

    def suspended_just_before_the_rename():
        def replace(*paths, real=os.replace):
            monkeypatch.setattr(os, "replace", real)
            os.kill(os.getpid(), signal.SIGSTOP)
            real(*paths)

        monkeypatch.setattr(os, "replace", replace)
        cache.update("kernels", KEY, lambda old: (old or b"") + b" gfx90a")

    with running(suspended_just_before_the_rename) as child:
        os.waitpid(child.pid, os.WUNTRACED)
        cache.update("kernels", KEY, lambda old: (old or b"") + b"gfx942")
        os.kill(child.pid, signal.SIGCONT)
        child.join(TIMEOUT)
    assert cache.get("kernels", KEY) == b"gfx942 gfx90a"


def test_a_writer_killed_halfway_leaves_the_old_entry_and_is_cleaned_up_after(cache):
    cache.put("kernels", KEY, b"old")
    with running(cache.update, "kernels", KEY, lambda old: os.kill(os.getpid(), signal.SIGKILL)) as child:
        child.join(TIMEOUT)
    shard = cache.main.file("kernels", KEY).parent
    assert (len(os.listdir(shard)), list(cache.keys("kernels"))) == (2, [KEY])
    assert cache.update("kernels", KEY, lambda old: old + b" new") == b"old new"
    assert len(os.listdir(shard)) == 1


def test_a_child_forked_under_a_lock_does_not_release_it(cache):
    lock = cache.lock(KEY)
    with lock:
        in_processes(1, lambda _: lock.__exit__(None, None, None))
        with cache.try_lock(KEY) as chosen:
            assert not chosen


def test_another_users_cache_serves_hits_and_misses_go_elsewhere(builds, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        monkeypatch.setenv("TMPDIR", name)
        theirs = Cache(Path(name, "theirs"))
        theirs.put("helpers", KEY, b"hit")
        os.utime(theirs.main.file("helpers", KEY), (0, 0))
        for path in [*theirs.path.rglob("*"), theirs.path]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        before = snapshot(theirs.path).keys()

        def work(_):
            if os.geteuid() == 0:
                os.setuid(65534)
            cache = Cache(theirs.path)
            return cache.get("helpers", KEY), get_or_build(cache, builds)

        assert in_processes(4, work) == [(b"hit", CODE)] * 4
        assert in_processes(1, work) == [(b"hit", CODE)]
        assert builds.value == 1
        assert snapshot(theirs.path).keys() == before


def test_an_overflow_that_others_can_write_is_not_read(tmp_path, temporary):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file/cache")
    cache.put("kernels", KEY, CODE)
    assert cache.get("kernels", KEY) == CODE
    (overflow,) = temporary.iterdir()
    overflow.chmod(0o777)
    assert cache.get("kernels", KEY) is None


def on_small_disk(mount, script):
    """Run Python with a file system of 256 KiB at `mount`, in a mount namespace of its own."""
    command = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=256k none "$0" && exec "$@"', mount]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("needs user and mount namespaces")
    prelude = f"import os, subprocess\nfrom torchext.store import *\nKEY, disk = {KEY!r}, {str(mount)!r}\n"
    done = subprocess.run([*command, sys.executable, "-c", prelude + script], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_full_disk_keeps_old_entries_and_new_ones_go_elsewhere(tmp_path):
    log = on_small_disk(
        tmp_path,
        """
cache = Cache(disk)
cache.put("kernels", KEY, b"old")
for _ in range(2):
    assert len(cache.update("kernels", KEY, lambda old: old + bytes(300_000))) > 300_000
assert cache.failed_writes == 2
assert len(Cache(disk).get("kernels", KEY)) == 600_003
assert Cache(disk, read_only=True).get("kernels", KEY) == b"old"
assert len(os.listdir(cache.main.file("kernels", KEY).parent)) == 1

cache.put("kernels", KEY, b"fits again")
assert list(cache.find("kernels", KEY)) == [b"fits again"]

os.environ["TMPDIR"] = disk
assert len(Cache(disk).update("helpers", KEY, lambda old: bytes(300_000))) == 300_000
assert Cache(disk).get("helpers", KEY) is None
""",
    )
    assert log.count("No space left on device") == 2  # once for each writer that met it


def test_a_read_only_mount_serves_hits_and_misses_go_elsewhere(tmp_path):
    log = on_small_disk(
        tmp_path,
        """
cache = Cache(disk)
cache.put("kernels", KEY, b"gfx90a")
os.utime(cache.main.file("kernels", KEY), (0, 0))
subprocess.run(["mount", "-o", "remount,ro,bind", disk], check=True)
assert cache.get("kernels", KEY) == b"gfx90a" and not os.listdir(os.environ["TMPDIR"])
with cache.lock(KEY), cache.try_lock(KEY) as chosen:
    assert not chosen
    cache.update("kernels", KEY, lambda old: old + b" gfx942")
assert Cache(disk).get("kernels", KEY) == b"gfx90a gfx942"
""",
    )
    assert "Read-only file system" in log


def test_a_pack_survives_an_addition_that_fills_the_disk(tmp_path):
    on_small_disk(
        tmp_path,
        """
from torchext.errors import PackError
from torchext.targets import Software
options = dict(software=Software(), profiles=[], extend=True)
write_pack(disk + "/p", [("helpers", KEY, os.urandom(100_000))], **options)
before = Pack(disk + "/p").sha256()
try:
    write_pack(disk + "/p", [("recipes", KEY, os.urandom(80_000))], **options)
except PackError as error:
    assert "No space left" in str(error)
else:
    raise AssertionError("two copies cannot have fitted")
assert Pack(disk + "/p").sha256() == before and os.listdir(disk) == ["p"]
""",
    )
