"""A command touches no other process and no one's shared memory, and nothing of it is left behind."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
from multiprocessing import shared_memory
from pathlib import Path

import pytest

from support.sandbox import confined, python, static
from support.tasks import is_gone, until

WAYS = ("kill", "tgkill", "sigqueue", "pidfd")


@pytest.fixture
def sidecar():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        is_alive = process.poll() is None
        process.kill()
    assert is_alive


@pytest.mark.parametrize("is_container", [False, True])
def test_a_signal_reaches_its_own_processes_and_no_other(sidecar, is_container):
    theirs = [*(word for way in WAYS for word in (way, sidecar.pid)), "kill", -sidecar.pid]
    script = f"""
        "$0" "$@"
        for way in {" ".join(WAYS)}; do sleep 600 & "$0" $way $!; wait; done
        daemon=$(setsid sh -c 'sleep 600 >/dev/null & echo $$'); "$0" kill -$daemon
    """
    done = confined(
        "sh", "-c", script, static("reach"), *theirs, wrapper=[static("container")] * is_container
    )
    assert done.output.splitlines() == ["Operation not permitted"] * 5 + ["done"] * 5
    assert f"process {sidecar.pid} (sleep)" in str(done.messages[1])


def test_another_process_keeps_its_priority_cores_and_limits(sidecar):
    code = """
import os, resource, sys
for pid in (int(sys.argv[1]), os.getpid()):
    for change in (
        lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
        lambda: os.sched_setaffinity(pid, [min(os.sched_getaffinity(pid))]),
        lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (99, 99)),
    ):
        try:
            change()
            print("changed")
        except PermissionError:
            print("refused")
"""
    assert python(code, sidecar.pid).output.split() == ["refused"] * 3 + ["changed"] * 3


def test_shared_memory_is_private_and_gone_afterwards():
    code = """
import multiprocessing, sys
from multiprocessing.shared_memory import SharedMemory
theirs, own = SharedMemory(sys.argv[1]), SharedMemory(sys.argv[2], create=True, size=4)
print(bytes(theirs.buf))
theirs.buf[:] = own.buf[:] = b"zero"
with multiprocessing.get_context("spawn").Pool(1) as pool:  # its queues have named semaphores
    print(pool.apply(eval, [f"open('/dev/shm/{own.name}').read()"]))
theirs.unlink()
import os; os._exit(0)
"""
    segment, name = shared_memory.SharedMemory(create=True, size=4), f"own-{secrets.token_hex(4)}"
    try:
        segment.buf[:] = b"data"
        assert python(code, segment.name, name, env={"PYTHONUNBUFFERED": "1"}).output.startswith(
            "b'data'\nzero\n"
        )
        assert (Path("/dev/shm", segment.name).read_bytes(), Path("/dev/shm", name).exists()) == (
            b"data",
            False,
        )
    finally:
        segment.unlink()


def test_system_v_memory_is_too():
    code = """
import ctypes, sys
libc, key, theirs = ctypes.CDLL(None), int(sys.argv[1]), int(sys.argv[2])
print(libc.shmget(key, 0, 0), libc.shmat(theirs, None, 0), libc.shmctl(theirs, 0, None))
own = libc.shmget(key, 4096, 0o3600)
print(own, libc.shmget(key, 0, 0) == own, libc.shmat(own, None, 0) != -1, libc.shmget(key, 4096, 0o3600))
"""
    libc, key = ctypes.CDLL(None), secrets.randbelow(1 << 30) + 1
    theirs = libc.shmget(key, 4096, 0o3600)
    try:
        *refused, own, is_found, is_attached, again = python(code, key, theirs).output.split()
        assert (refused, is_found, is_attached, again) == (["-1"] * 3, "True", "True", "-1")
        left = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
        assert (str(theirs) in left, own in left) == (True, False)
    finally:
        libc.shmctl(theirs, 0, None)


def test_after_sigkill_of_torchext_no_process_and_no_folder_remains(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    script = """
        mkdir -p locked/in; chmod 0 locked/in locked
        sleep 600 & echo $$ $! $(env -i setsid sh -c 'sleep 600 >/dev/null & echo $!') $PPID
        while :; do date > "$TMPDIR/$((n += 1))"; done
    """
    build = ["build", "--arch", "mi300x", "--log", log := tmp_path / "log", "--", "sh", "-c", script]
    command = [static("container"), sys.executable, "-m", "torchext", *build]
    environ = {**os.environ, "TMPDIR": temporary}
    with subprocess.Popen(command, env=environ, cwd=tmp_path, start_new_session=True) as torchext:
        pids = until(lambda: log.exists() and log.read_text().split()[1:])
        os.killpg(torchext.pid, signal.SIGKILL)
    assert len(pids) == 4
    assert until(lambda: all(map(is_gone, pids)) and not os.listdir(temporary))
