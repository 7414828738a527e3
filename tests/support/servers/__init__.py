"""PyPI's vLLM and SGLang on the stand-in node. `scripts/servers` installs them."""

import json
import os
import shutil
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
from support.node.compilers import without_compilers

SITE = Path(__file__).with_name("site")


def machine(directory, gpus, rocm=lambda node: node):
    """With no GPUs, it is a build machine. `rocm` is `with_hipcc`, or `as_for_sglang`."""
    node = RocmNode(directory, gpus, first=SITE)
    node.environ |= {
        "PATH": os.pathsep.join(
            [str(Path(sys.executable).parent), str(rocm(node).environ.get("PATH", os.environ["PATH"]))]
        ),
        "FAKE_HIP_LOG": "",  # a server makes millions of calls
        "HF_HUB_OFFLINE": "1",
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # it would compile an extension in each process
        "VLLM_CACHE_ROOT": node.directory / "vllm",
        "VLLM_CONFIG_ROOT": node.directory / "config",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_CACHE_DIR": node.directory / "sglang",
        "SGLANG_JIT_CACHE_DIR": node.directory / "sglang/jit",
        "RES_OPTIONS": "attempts:0",  # torch's store would ask DNS for the loopback's name
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "XDG_STATE_HOME": node.directory / "state",
    }
    return node


def as_for_sglang(node):
    """No compiler, but what SGLang needs to read the GPU's memory from rocminfo."""
    tools = without_compilers(node).environ["PATH"]
    for name in ("grep", "awk"):
        (tools / name).symlink_to(shutil.which(name))
    with (tools / "rocminfo").open("a") as script:
        script.write(f"echo '  Pool 1\n    Size: {192 << 20}({192 << 20:#x}) KB'\n")
    return node


@contextmanager
def serving(node, runner, arguments, env=None, program="vllm"):
    """Runs `torchext run PROGRAM RUNNER -- serve ARGUMENTS`, or without `runner` the program alone.

    The result has .port, and .seconds until it was ready or else None. Afterwards it has .log and .stats.
    A headless one is not waited for.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = SimpleNamespace(port=free.getsockname()[1], seconds=None)
    ours = [sys.executable, "-m", "torchext", "run", program, "--json", "--no-log", *(runner or ()), "--"]
    command = [*(ours if runner is not None else [program]), "serve", *arguments]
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
        while process.poll() is None and server.seconds is None and "--headless" not in arguments:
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
