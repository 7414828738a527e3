"""PyPI's vLLM on the stand-in node. `scripts/servers` installs it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from support.node import RocmNode

SITE = Path(__file__).with_name("site")


def machine(directory, gpus):
    """With no GPUs, it is a build machine."""
    node = RocmNode(directory, gpus, first=SITE)
    node.environ |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "FAKE_HIP_LOG": "",  # a server makes millions of calls
        "HF_HUB_OFFLINE": "1",
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # it would compile an extension in each process
        "VLLM_CACHE_ROOT": node.directory / "vllm",
        "VLLM_CONFIG_ROOT": node.directory / "config",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "XDG_STATE_HOME": node.directory / "state",
    }
    return node


@contextmanager
def serving(node, runner, arguments, env=None):
    """Runs `torchext run vllm RUNNER -- serve ARGUMENTS`, or without `runner` vLLM alone.

    The result has .port, and .seconds until it was ready or else None. Afterwards it has .log and .stats.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = SimpleNamespace(port=free.getsockname()[1], seconds=None)
    ours = [sys.executable, "-m", "torchext", "run", "vllm", "--json", "--no-log", *(runner or ()), "--"]
    command = [*(ours if runner is not None else ["vllm"]), "serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", server.port, "--disable-custom-all-reduce"]
    environ = {name: str(value) for name, value in {**os.environ, **node.environ, **(env or {})}.items()}
    log, output, started = node.directory / "log", node.directory / "output", time.monotonic()
    with log.open("w") as errors, output.open("w") as results:
        process = subprocess.Popen(
            [*map(str, command)],
            env=environ,
            cwd=node.directory,
            stdout=results,
            stderr=errors,
            process_group=0,
        )
    try:
        while process.poll() is None and server.seconds is None:
            try:
                httpx.get(f"http://127.0.0.1:{server.port}/health", trust_env=False).raise_for_status()
                server.seconds = time.monotonic() - started
            except httpx.HTTPError:
                time.sleep(0.2)
        yield server
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGTERM)
        process.wait(120)
    server.log = log.read_text() + output.read_text()
    server.stats = json.loads(output.read_text())["stats"] if runner is not None else None
