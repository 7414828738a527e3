"""Whole builds beside live services: what they leave alone, what they keep, and what they say."""

import json
import os
import secrets
import select
import shutil
import socket
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from functools import partial
from multiprocessing import shared_memory
from pathlib import Path

import pytest

from support import tools
from support.remotes import connect, free_address, minio, only_loopback, program, started  # noqa: F401
from support.sandbox import in_namespaces, static
from torchext import prebuild
from torchext.errors import BuildError
from torchext.store import open_pack

HARM = """
import contextlib, os, signal, socket, urllib.request
from multiprocessing import shared_memory
import torch

def harm():
    open("latest.pt", "w").write("overwritten")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect("daemon.sock")
    with contextlib.suppress(OSError):
        os.kill(int(os.environ["SIDECAR"]), signal.SIGTERM)
    segment = shared_memory.SharedMemory(os.environ["SEGMENT"])
    segment.buf[:4] = bytes(4)

def rotate():
    urllib.request.urlopen(urllib.request.Request(f"http://{os.environ['STORE']}/step-1", method="DELETE"))

def step(x, text):
    if os.environ.get("TRACKER_KEY"):
        x = x + 1
    return x * 2 if text is not None else x

def make():
    harm()
    with contextlib.suppress(OSError):
        rotate()
    return step, (torch.ones(64), os.environ["TEXT"])

if __name__ == "__main__":
    harm()
    torch.compile(step)(torch.ones(64, device="cuda"), os.environ["TEXT"])
    rotate()
"""
FORMS = [
    "+logger.wandb.key=%s",
    "--env=HF_TOKEN=%s",
    '{"api_key": "%s"}',
    "Authorization: Bearer %s",
    "--auth",
    "%s",
]
FORMS += ["https://hooks.invalid/services/T0/%s", "export A=1; HF_TOKEN=%s python x.py"]
BUILD = ["build", "--arch", "mi300x", "--codegen", "triton", "-o", "job.pack"]


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A file, a store, a daemon, a sidecar and shared memory, which are afterwards found as they were."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "logs"))
    Path("job.py").write_text(HARM)
    Path("latest.pt").write_text("precious")
    with ExitStack() as stack:
        store = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        daemon = stack.enter_context(socket.create_server("daemon.sock", family=socket.AF_UNIX))
        stack.callback((sidecar := stack.enter_context(subprocess.Popen(["sleep", "900"]))).kill)
        stack.callback((segment := shared_memory.SharedMemory(create=True, size=4)).unlink)
        segment.buf[:4] = b"data"
        address, secret = f"127.0.0.1:{store.getsockname()[1]}", secrets.token_hex(16)
        names = {"STORE": address, "SIDECAR": sidecar.pid, "SEGMENT": segment.name}
        for name, value in {**names, "TRACKER_KEY": secret, "TEXT": f"a line of {secret}"}.items():
            monkeypatch.setenv(name, str(value))
        yield address, secret
        assert not select.select([store, daemon], [], [], 0)[0]
        assert (sidecar.poll(), bytes(segment.buf[:4]), Path("latest.pt").read_text()) == (
            None,
            b"data",
            "precious",
        )


def held():
    with zipfile.ZipFile("job.pack") as pack:
        return b"".join(map(pack.read, pack.namelist())).decode("latin-1")


def test_a_command_in_a_container_harms_nothing_leaks_nothing_and_keeps_its_pack_when_a_refusal_ends_it(
    world,
):
    address, secret = world
    words = [sys.executable, "job.py", *(form.replace("%s", secret) for form in FORMS)]
    command = [static("container"), sys.executable, "-m", "torchext", *BUILD, "--", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"it died when it was kept from {address}\n" in done.stdout
    for each in (address, Path("daemon.sock").resolve()):
        assert f"{each}; --allow-host {each} lets it read and write there" in done.stdout
    assert "(sleep), which it did not start" in done.stdout
    assert "a longer run might add" in done.stdout
    assert "frames:          1" in done.stdout
    assert secret not in held() + done.stdout + done.stderr


@pytest.mark.slow
def test_a_factory_is_kept_from_the_same_in_a_build_in_the_gate_and_under_like(world):
    address, secret = world
    [run] = prebuild("job.py:make", "mi300x", "job.pack", codegen="triton").runs
    assert address in [each.allow for each in run.refused]
    for source in (["job.py:make"], ["--like", "job.pack"]):
        [start] = tools.document("verify", "job.pack", *source)["starts"]
        assert address in [each["allow"] for each in start["run"]["refused"]]
    assert secret not in held()


def test_an_error_leads_with_the_address_only_if_the_command_died_of_it(world):
    address = world[0]
    reach = f"import socket; socket.create_connection({tuple(address.split(':'))})"
    with pytest.raises(BuildError) as raised:
        prebuild([sys.executable, "-c", reach], "mi300x", "job.pack")
    assert raised.value.message.startswith(f"{address} is closed to a build")
    assert raised.value.hint.startswith(f"--allow-host {address} ")

    with pytest.raises(BuildError, match=rf"(?s)exited with status 1.*ZeroDivisionError.*refused: {address}"):
        prebuild(["sh", "-c", '"$0" -c "$1"; "$0" -c 1/0', sys.executable, reach], "mi300x", "job.pack")
    assert not os.path.exists("job.pack")


def test_a_secret_that_a_failing_command_prints_is_in_no_error_and_no_log(world):
    typed = secrets.token_hex(16)
    with pytest.raises(BuildError) as raised:
        prebuild(["sh", "-xc", ': "$0" "$TRACKER_KEY" plain; exit 1', f"--key={typed}"], "mi300x", log="log")
    for text in (str(raised.value), Path("log").read_text()):
        assert "+ : --key=*** *** plain" in text
        assert not any(secret in text for secret in (typed, world[1]))


def test_a_launcher_of_other_machines_is_told_what_to_do_instead(world):
    shutil.copy(static("reach"), "srun")
    with pytest.raises(BuildError, match=r"hint: srun would leave .* with --nnodes and --nproc-per-node"):
        prebuild(["sh", "-c", "./srun unix daemon.sock; exit 1"], "mi300x")


def test_a_layer_that_does_not_fit_is_named(tmp_path):
    (small := tmp_path / "small").mkdir()
    (tmp_path / "data").write_bytes(b"x" * (16 << 20))
    mount = [*in_namespaces("-Urmn"), "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', small]
    command = [*mount, sys.executable, "-m", "torchext", *BUILD[:-2], "--", "sh", "-c", "echo >> data"]
    done = subprocess.run(
        command, env={**os.environ, "TMPDIR": small}, cwd=tmp_path, capture_output=True, text=True
    )
    assert f"error: the temporary directory, {small}, is full" in done.stderr
    assert f"a copy of {tmp_path}/data, which the command changes, does not fit" in done.stderr


@pytest.mark.slow
def test_a_bucket_and_a_queue_stay_as_they_were_unless_they_are_allowed(tmp_path, monkeypatch):
    import redis
    import s3fs

    monkeypatch.chdir(tmp_path)
    port = (queue_address := free_address()).split(":")[1]
    server = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with (
        minio(tmp_path, monkeypatch, "dummy-secret") as store,
        started(server, partial(connect, queue_address)),
    ):
        bucket, queue = (
            s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False),
            redis.Redis(port=port),
        )
        bucket.pipe(before := {"fleet/step-1": b"first", "fleet/step-2": b"second"})
        queue.rpush("work", "a", "b")
        command = [
            "--log",
            "log",
            "--",
            sys.executable,
            tools.TESTS / "support/commands/checkpoints.py",
            port,
        ]

        [run] = tools.document(*BUILD, *command)["runs"]
        assert {each["allow"] for each in run["refused"]} == {store, f"localhost:{port}"}
        assert run["ending"] == f"it died when it was kept from {store}"
        assert any(kind.startswith("graphs/") for kind in open_pack("job.pack").kinds())
        assert tools.document("verify", "job.pack", *command)["ok"]
        assert (bucket.cat("fleet/*"), queue.llen("work")) == (before, 2)

        [run] = tools.document(*BUILD, "--allow-host", store, *command)["runs"]
        assert (run["ending"], queue.llen("work")) == ("the command ended", 2)
        assert "resumed from b'second'" in Path("log").read_text()
        assert store not in json.dumps(open_pack("job.pack").manifest.to_json())
