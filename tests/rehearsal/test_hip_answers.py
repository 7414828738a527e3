"""The answers for a ROCm build of torch, asked by a client that is compiled against HIP's own headers."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchext.gpu import native

INCLUDE = Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"

CLIENT = r"""
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <cstdio>
#define SHOW(value) std::printf("\"%s\": %lld, ", #value, static_cast<long long>(value))
extern "C" void ask() {
  int count = -1, device = -1, of_stream = -1, least = 0, greatest = 0, active = 0;
  unsigned flags;
  struct { hipDeviceProp_t p; int after = 7; } out;
  hipDeviceProp_t& p = out.p;
  const int status = hipGetDeviceCount(&count) | hipSetDevice(3) | hipGetDevice(&device) |
      hipStreamGetDevice(nullptr, &of_stream) | hipGetDeviceProperties(&p, device) |
      hipDeviceGetStreamPriorityRange(&least, &greatest) | hipDevicePrimaryCtxGetState(0, &flags, &active) |
      hipGetLastError();
  const bool refuses = hipSetDevice(count) == hipErrorInvalidDevice &&
      hipGetDevice(nullptr) == hipErrorInvalidValue;
  std::printf("{");
  SHOW(status); SHOW(refuses); SHOW(count); SHOW(device); SHOW(of_stream); SHOW(least - greatest);
  SHOW(active); SHOW(out.after);
  SHOW(p.major); SHOW(p.minor); SHOW(p.multiProcessorCount); SHOW(p.warpSize);
  SHOW(p.sharedMemPerBlock); SHOW(p.sharedMemPerMultiprocessor); SHOW(p.maxSharedMemoryPerMultiProcessor);
  SHOW(p.regsPerBlock); SHOW(p.regsPerMultiprocessor); SHOW(p.maxThreadsPerBlock); SHOW(p.maxThreadsDim[2]);
  SHOW(p.maxGridSize[0]); SHOW(p.maxThreadsPerMultiProcessor); SHOW(p.totalGlobalMem); SHOW(p.asicRevision);
  std::printf("\"name\": \"%s\", \"arch\": \"%s\"}", p.name, p.gcnArchName);
}
"""

# The order is a worker's: the answers, then a library that needs HIP, then the profile.
WORKER = """
import ctypes, sys
from torchext.gpu import native
from torchext.gpu.properties import DeviceProperties
from torchext.targets import PROFILES
native.is_rocm_torch = lambda: True
native.library()
client = ctypes.CDLL(sys.argv[1])
native.set_device(DeviceProperties.of(PROFILES["mi355x"]))
client.ask()
"""

EXPECTED = {
    "status": 0, "refuses": 1, "count": 8, "device": 3, "of_stream": 3, "least - greatest": 2, "active": 1,
    "out.after": 7, "p.major": 9, "p.minor": 5, "p.multiProcessorCount": 256, "p.warpSize": 64,
    "p.sharedMemPerBlock": 163840, "p.sharedMemPerMultiprocessor": 163840,
    "p.maxSharedMemoryPerMultiProcessor": 163840, "p.regsPerBlock": 131072,
    "p.regsPerMultiprocessor": 131072,
    "p.maxThreadsPerBlock": 1024, "p.maxThreadsDim[2]": 1024, "p.maxGridSize[0]": 2**31 - 1,
    "p.maxThreadsPerMultiProcessor": 2048, "p.totalGlobalMem": 288 << 30, "p.asicRevision": 0,
    "name": "AMD Instinct MI355X", "arch": "gfx950:sramecc+:xnack-",
}  # fmt: skip


def ask(directory, *link):
    client = directory / "client.so"
    command = [
        "c++",
        "-std=c++17",
        "-w",
        "-shared",
        "-fPIC",
        f"-I{INCLUDE}",
        "-xc++",
        "-",
        "-o",
        client,
        *link,
    ]
    subprocess.run(command, input=CLIENT, text=True, check=True)
    return json.loads(
        subprocess.run([sys.executable, "-c", WORKER, client], stdout=subprocess.PIPE, check=True).stdout
    )


def test_answers_have_the_layout_and_the_codes_of_hips_headers(tmp_path):
    assert ask(tmp_path) == EXPECTED


@pytest.mark.rocm_libs
def test_answers_win_over_the_real_runtimes_versioned_symbols(tmp_path):
    libraries = Path(os.environ["TORCHEXT_TEST_ROCM"], "lib")
    assert ask(tmp_path, f"-L{libraries}", "-lamdhip64", f"-Wl,-rpath,{libraries}") == EXPECTED


def test_the_library_needs_no_library_that_torch_would_load():
    needed = subprocess.run(["ldd", native.LIBRARY], capture_output=True, text=True, check=True).stdout
    assert not [
        name for name in ("libtorch.", "libtorch_", "libc10", "amdhip", "python", "stdc++") if name in needed
    ]
