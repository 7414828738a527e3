"""A node of AMD GPUs for tests: a HIP library that records every call and runs no machine code.

A test makes a `FakeNode`, runs a program on it, and reads what reached HIP:

    node = FakeNode(tmp_path)
    node.run('''
        from support import fake_hip
        fake_hip.activate(device=7)          # Triton's own AMD driver and launcher
        add[(4,)](x, y, out, 1024, BLOCK=256)     # CPU tensors pass for device memory
    ''')
    [launch] = node.launches()               # .kernel .device .image .grid .block .lds .stream .arguments
"""

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from filelock import FileLock


class Gpu(NamedTuple):
    target_id: str
    compute_units: int
    registers: int = 131072  # ROCm 7.2's figure; 6.3 reports half as many


MI250 = Gpu("gfx90a:sramecc+:xnack-", 104)
MI300X = Gpu("gfx942:sramecc+:xnack-", 304)
MI355X = Gpu("gfx950:sramecc+:xnack-", 256)
MIXED = (
    MI250,
    Gpu("gfx90a:sramecc-:xnack+", 110),
    MI300X,
    Gpu("gfx942:sramecc+:xnack+", 228),
    MI355X,
    Gpu("gfx908:sramecc+:xnack-", 120),
    Gpu("gfx1100", 48),
    MI300X,
)

_TESTS = Path(__file__).parents[1]


def hip_headers():
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"


@functools.cache
def library():
    """Builds the library once for each source and set of headers, and returns its path."""
    source = Path(__file__).with_suffix(".cpp")
    digest = hashlib.sha256(source.read_bytes() + bytes(hip_headers())).hexdigest()[:16]
    directory = Path(tempfile.gettempdir(), f"torchext-test-hip-{os.getuid()}-{digest}")
    directory.mkdir(mode=0o700, exist_ok=True)
    assert directory.stat().st_uid == os.getuid(), f"{directory} is another user's"
    path = directory / "libamdhip64.so"
    with FileLock(directory / "lock"):
        if not path.exists():
            flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libamdhip64.so"]
            subprocess.run(["c++", *flags, f"-I{hip_headers()}", source, "-o", directory / "new"], check=True)
            (directory / "new").rename(path)
    return path


class FakeNode:
    """`fail` is a call and its code: ("hipModuleLoadData", 209). `strict` refuses memory not hipMalloc's."""

    def __init__(self, directory, gpus=MIXED, *, fail=None, strict=False):
        self.directory = Path(tempfile.mkdtemp(prefix="node-", dir=directory))
        self._log = self.directory / "calls.jsonl"
        self._log.touch()
        self.environ = {
            "TORCHEXT_HIP_LIBRARY": str(library()),
            "TRITON_LIBHIP_PATH": str(library()),
            "FAKE_HIP_DEVICES": " ".join(str(value) for gpu in gpus for value in gpu),
            "FAKE_HIP_LOG": str(self._log),
            "FAKE_HIP_FAIL": "{}={}".format(*fail) if fail else "",
            "FAKE_HIP_STRICT": "1" if strict else "",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_TESTS), os.environ.get("PYTHONPATH")])),
        }

    def run(self, program, *arguments, env=None, check=True, timeout=600):
        """Runs Python source, a script (a Path) or a command (a list). None in `env` unsets a variable."""
        if isinstance(program, str):  # Triton reads a kernel's source from its file
            source, program = textwrap.dedent(program), self.directory / "program.py"
            program.write_text(source)
        command = program if isinstance(program, list) else [sys.executable, program]
        environ = {**os.environ, **self.environ, **(env or {})}
        done = subprocess.run(
            [*map(str, command), *map(str, arguments)],
            env={name: str(value) for name, value in environ.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0 or not check, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def clear(self):
        self._log.write_text("")

    def calls(self, prefix=""):
        """The calls that start with `prefix`, each with .name, .status, .pid and the current .device."""
        calls = [SimpleNamespace(**json.loads(line)) for line in self._log.read_text().splitlines()]
        images = {}
        for call in calls:
            if hasattr(call, "image"):
                images[call.pid, call.module] = call.image = bytes.fromhex(call.image)
            if hasattr(call, "arguments"):
                call.image = images.get((call.pid, call.module))
                call.arguments = [bytes.fromhex(argument) for argument in call.arguments]
                call.grid, call.block = tuple(call.grid), tuple(call.block)
        return [call for call in calls if call.name.startswith(prefix)]

    def loads(self):
        """The modules loaded, each with the code object as its .image."""
        return [call for call in self.calls("hipModuleLoad") if call.status == 0]

    def launches(self):
        """The launches accepted. Each has the bytes of as many .arguments as its code object declares."""
        return [call for call in self.calls() if hasattr(call, "arguments") and call.status == 0]


# The rest is for the programs that run on a FakeNode.


@functools.cache
def hip():
    return ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"])


def set_device(index):
    assert hip().hipSetDevice(index) == 0


def current_device():
    index = ctypes.c_int()
    assert hip().hipGetDevice(ctypes.byref(index)) == 0
    return index.value


_streams, _streams_lock = {}, threading.Lock()


def stream(device):
    """One stream for each device. HIP refuses a launch on it while another device is current."""
    with _streams_lock:
        if device not in _streams:
            previous, handle = current_device(), ctypes.c_void_p()
            set_device(device)
            assert hip().hipStreamCreate(ctypes.byref(handle)) == 0
            set_device(previous)
            _streams[device] = handle.value
        return _streams[device]


def activate(device=0, *, shared_helper=True):
    """Makes Triton's own AMD driver the active one, and returns it.

    Only what that driver asks of a ROCm torch is replaced: the current device, its stream, and the
    benchmarker, which runs a candidate once and finds all equally fast. Triton's C helper is compiled once
    for all tests; without `shared_helper` the driver gets it as it would on a node.
    """
    import torch
    import triton
    from triton.backends.amd.driver import HIPDriver

    def benchmark(function, quantiles=None, **_):
        function()
        return [1.0] * len(quantiles) if quantiles else 1.0

    shared = {"TRITON_CACHE_DIR": str(Path(os.environ["TRITON_LIBHIP_PATH"]).parent / "triton")}
    if shared_helper:
        with mock.patch.dict(os.environ, shared):
            driver = HIPDriver()
    else:
        driver = HIPDriver()
    driver.get_current_device, driver.set_current_device = current_device, set_device
    driver.get_current_stream = stream
    driver.get_active_torch_device = lambda: torch.device("cpu")
    driver.get_benchmarker = lambda: benchmark
    triton.runtime.driver.set_active(driver)
    set_device(device)
    return driver
