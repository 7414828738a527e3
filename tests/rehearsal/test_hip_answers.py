"""The answers for a ROCm build of torch, asked by a client that is compiled against HIP's own headers."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import tools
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
  SHOW(p.l2CacheSize); SHOW(p.clockRate); SHOW(p.memoryClockRate); SHOW(p.memoryBusWidth);
  SHOW(p.sharedMemPerBlockOptin); SHOW(p.cooperativeLaunch);
  int value, differing = 0;
#define SAME(name, field) \
  differing += hipDeviceGetAttribute(&value, hipDeviceAttribute##name, 1) || value != int(p.field);
  SAME(ClockRate, clockRate) SAME(L2CacheSize, l2CacheSize) SAME(WarpSize, warpSize)
  SAME(ComputeCapabilityMajor, major) SAME(ComputeCapabilityMinor, minor) SAME(Integrated, integrated)
  SAME(MaxBlockDimZ, maxThreadsDim[2]) SAME(MaxGridDimX, maxGridSize[0]) SAME(MaxGridDimZ, maxGridSize[2])
  SAME(MaxThreadsPerBlock, maxThreadsPerBlock) SAME(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor)
  SAME(MemoryBusWidth, memoryBusWidth) SAME(MemoryClockRate, memoryClockRate) SAME(PciBusId, pciBusID)
  SAME(MultiprocessorCount, multiProcessorCount) SAME(MaxRegistersPerBlock, regsPerBlock)
  SAME(MaxRegistersPerMultiprocessor, regsPerMultiprocessor) SAME(MaxSharedMemoryPerBlock, sharedMemPerBlock)
  SAME(SharedMemPerBlockOptin, sharedMemPerBlockOptin) SAME(CooperativeLaunch, cooperativeLaunch)
  SAME(MaxSharedMemoryPerMultiprocessor, maxSharedMemoryPerMultiProcessor) SAME(AsicRevision, asicRevision)
  const int unknown = hipDeviceGetAttribute(&value, hipDeviceAttributeMaxTexture1DWidth, 0);
  SHOW(differing); SHOW(unknown);
  std::printf("\"name\": \"%s\", \"arch\": \"%s\"}", p.name, p.gcnArchName);
}
"""

# With clang's own code for `<<<>>>`, and for registering what the file defines.
LAUNCHER = r"""
#include <hip/hip_runtime_api.h>
#include <cstdio>
#define SHOW(value) std::printf("\"%s\": %lld, ", #value, static_cast<long long>(value))
__attribute__((device)) float factor;
__attribute__((global)) void scale(float* x) { *x *= factor; }
extern "C" void ask() {
  float* const x = reinterpret_cast<float*>(1ULL << 60);
  const void* const kernel = reinterpret_cast<const void*>(scale);
  hipModule_t module = nullptr;
  hipFunction_t named = nullptr, by_symbol = nullptr;
  hipFuncAttributes attributes;
  int by_threads, by_lds, grid, block, read = 7, copied = 0, five = 5;
  scale<<<dim3(1, 2, 3), 64, 16>>>(x);
  const int status = hipGetLastError() | hipPeekAtLastError() | hipModuleLoadData(&module, "") |
      hipModuleGetFunction(&named, module, "scale") | hipGetFuncBySymbol(&by_symbol, kernel) |
      hipModuleLaunchKernel(named, 1, 1, 1, 64, 1, 1, 0, nullptr, nullptr, nullptr) |
      hipFuncSetAttribute(kernel, hipFuncAttributeMaxDynamicSharedMemorySize, 1) |
      hipFuncGetAttributes(&attributes, kernel) | hipModuleUnload(module) |
      hipOccupancyMaxActiveBlocksPerMultiprocessor(&by_threads, kernel, 200, 0) |
      hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(&by_lds, named, 64, 65536) |
      hipModuleOccupancyMaxPotentialBlockSize(&grid, &block, named, 0, 512) |
      hipMemsetAsync(x, 0, 4) | hipMemcpyAsync(x, &five, 4, hipMemcpyHostToDevice) |
      hipMemcpyAsync(&read, x, 4, hipMemcpyDeviceToHost) | hipMemcpy(&copied, &five, 4, hipMemcpyDefault) |
      hipStreamSynchronize(nullptr) | hipDeviceSynchronize();
  const bool handles = module && named && by_symbol;
  const bool refuses = hipModuleLoad(&module, "/no/such.co") == hipErrorFileNotFound;
  std::printf("{");
  SHOW(status); SHOW(handles); SHOW(refuses); SHOW(attributes.maxThreadsPerBlock); SHOW(by_threads);
  SHOW(by_lds); SHOW(grid); SHOW(block); SHOW(read);
  std::printf("\"copied\": %d}", copied);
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
    "p.l2CacheSize": 4 << 20, "p.clockRate": 2_400_000, "p.memoryClockRate": 2_000_000,
    "p.memoryBusWidth": 8192, "p.sharedMemPerBlockOptin": 163840, "p.cooperativeLaunch": 1,
    "differing": 0, "unknown": 1,
    "name": "AMD Instinct MI355X", "arch": "gfx950:sramecc+:xnack-",
}  # fmt: skip


def ask(directory, *link, source=CLIENT, compiler=("c++", "-xc++")):
    client = directory / "client.so"
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", f"-I{INCLUDE}"]
    (file := directory / "client").write_text(source)
    subprocess.run([*compiler, *flags, file, "-o", client, *link], check=True)
    return json.loads(
        subprocess.run([sys.executable, "-c", WORKER, client], stdout=subprocess.PIPE, check=True).stdout
    )


def test_answers_have_the_layout_and_the_codes_of_hips_headers(tmp_path):
    assert ask(tmp_path) == EXPECTED


@pytest.mark.rocm_libs
def test_answers_win_over_the_real_runtimes_versioned_symbols(tmp_path):
    libraries = Path(os.environ["TORCHEXT_TEST_ROCM"], "lib")
    assert ask(tmp_path, f"-L{libraries}", "-lamdhip64", f"-Wl,-rpath,{libraries}") == EXPECTED


@pytest.mark.clang
def test_a_library_of_hip_kernels_loads_and_launches_with_no_runtime(tmp_path):
    hip = ["-xhip", "--offload-arch=gfx950", "-nogpulib", "-nogpuinc", "-no-hip-rt", "-D__HIP_PLATFORM_AMD__"]
    assert ask(tmp_path, source=LAUNCHER, compiler=["clang-22", *hip]) == {
        "status": 0, "handles": 1, "refuses": 1, "attributes.maxThreadsPerBlock": 1024, "by_threads": 8,
        "by_lds": 2, "grid": 4 * 256, "block": 512, "read": 0, "copied": 5,
    }  # fmt: skip


@pytest.mark.parametrize(
    "bundled", ["torch/lib/libnuma.so.1", "_rocm_sdk_core/lib/rocm_sysdeps/lib/librocm_sysdeps_numa.so.1"]
)
def test_rocshmem_finds_libnuma_under_its_bare_name(tmp_path, monkeypatch, bundled):
    monkeypatch.setattr(native, "torch_directory", lambda: tmp_path / "torch")
    for name in (bundled, "torch/lib/libtorch_rocshmem.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(native.LIBRARY, tmp_path / name)  # any library serves
    variables = native.loader_variables(tmp_path, {})
    opening = "import ctypes; ctypes.CDLL('libnuma.so'); print(open('/proc/self/maps').read())"
    assert bundled in tools.python("-c", opening, env=variables).stdout


def test_the_library_needs_no_library_that_torch_would_load():
    needed = subprocess.run(["ldd", native.LIBRARY], capture_output=True, text=True, check=True).stdout
    assert not [
        name for name in ("libtorch.", "libtorch_", "libc10", "amdhip", "python", "stdc++") if name in needed
    ]
