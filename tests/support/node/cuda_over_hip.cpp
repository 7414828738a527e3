// Stands in for libcudart and libcuda, and passes each call to the HIP function that hipify would have named.
// HIP is reached through the dynamic linker, as from libtorch_hip, so a library loaded earlier wins.
// A call that is not here stops the process with its name.

#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace nv {
#include <driver_types.h>
}

// The two have the same arguments and error numbers.
#define SAME(cuda, hip) asm(".text\n.globl " #cuda "\n.type " #cuda ",@function\n" #cuda ": jmp " #hip "@PLT");
#define RUNTIME(name) SAME(cuda##name, hip##name)
#define DRIVER(name) SAME(cu##name, hip##name)
#define NOTHING(name) extern "C" int name() { return 0; }

RUNTIME(GetDeviceCount) RUNTIME(GetDevice) RUNTIME(SetDevice) RUNTIME(DeviceSynchronize)
RUNTIME(GetLastError) RUNTIME(PeekAtLastError) RUNTIME(GetErrorName) RUNTIME(GetErrorString)
RUNTIME(Malloc) RUNTIME(Free) RUNTIME(MemGetInfo) RUNTIME(Memcpy) RUNTIME(MemcpyAsync) RUNTIME(MemsetAsync)
RUNTIME(StreamCreateWithPriority) RUNTIME(StreamSynchronize) RUNTIME(StreamWaitEvent) RUNTIME(StreamQuery)
RUNTIME(StreamIsCapturing) RUNTIME(ThreadExchangeStreamCaptureMode) RUNTIME(DeviceCanAccessPeer)
RUNTIME(EventCreateWithFlags) RUNTIME(EventRecord) RUNTIME(EventRecordWithFlags) RUNTIME(EventQuery)
RUNTIME(EventSynchronize) RUNTIME(EventElapsedTime) RUNTIME(EventDestroy)
RUNTIME(LaunchKernel) RUNTIME(DriverGetVersion) RUNTIME(RuntimeGetVersion)
RUNTIME(StreamBeginCapture) RUNTIME(StreamEndCapture) RUNTIME(GraphGetNodes) RUNTIME(GraphInstantiateWithFlags)
RUNTIME(GraphLaunch) RUNTIME(GraphDestroy) RUNTIME(GraphExecDestroy)
SAME(__cudaLaunchKernel, hipLaunchKernel) SAME(cudaHostAlloc, hipHostMalloc) SAME(cudaFreeHost, hipHostFree)
DRIVER(DevicePrimaryCtxGetState) DRIVER(CtxGetCurrent)
DRIVER(ModuleLoad) DRIVER(ModuleLoadData) DRIVER(ModuleUnload) DRIVER(ModuleGetFunction) DRIVER(FuncGetAttribute)
DRIVER(PointerGetAttribute)

// ATen's own kernels are NVIDIA machine code. They are never registered, and their launches carry no function.
NOTHING(__cudaRegisterFatBinary) NOTHING(__cudaRegisterFatBinaryEnd) NOTHING(__cudaUnregisterFatBinary)
NOTHING(__cudaRegisterFunction) NOTHING(__cudaRegisterVar) NOTHING(__cudaInitModule) NOTHING(__cudaGetKernel)
NOTHING(__cudaPushCallConfiguration) NOTHING(__cudaPopCallConfiguration) NOTHING(cudaFuncSetAttribute)
NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig)

namespace {

hipError_t current_properties(hipDeviceProp_t* properties) {
  int device;
  const hipError_t status = hipGetDevice(&device);
  return status ? status : hipGetDeviceProperties(properties, device);
}

}  // namespace

extern "C" {

int cudaPointerGetAttributes(nv::cudaPointerAttributes* out, const void*) { return *out = {}, 0; }  // nothing is pinned

int cudaGetDeviceProperties(nv::cudaDeviceProp* out, int device) {
  hipDeviceProp_t in;
  if (const hipError_t status = hipGetDeviceProperties(&in, device)) return status;
  *out = {};
  strcpy(out->name, in.gcnArchName);  // a CUDA build's gcnArchName is its name
#define COPY(field) memcpy(&out->field, &in.field, sizeof out->field);
  COPY(totalGlobalMem) COPY(sharedMemPerBlock) COPY(regsPerBlock) COPY(warpSize) COPY(maxThreadsPerBlock)
  COPY(maxThreadsDim) COPY(maxGridSize) COPY(major) COPY(minor) COPY(multiProcessorCount) COPY(l2CacheSize)
  COPY(maxThreadsPerMultiProcessor) COPY(sharedMemPerMultiprocessor) COPY(regsPerMultiprocessor) COPY(memoryBusWidth)
  out->sharedMemPerBlockOptin = in.sharedMemPerBlock;
  return 0;
}

// CUDA 12's names.
SAME(cudaGetDeviceProperties_v2, cudaGetDeviceProperties) SAME(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  hipDeviceProp_t in;
  if (const hipError_t status = hipGetDeviceProperties(&in, device)) return status;
  switch (attribute) {
    case nv::cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case nv::cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = in.sharedMemPerBlock; return 0;
    case nv::cudaDevAttrMultiProcessorCount: *value = in.multiProcessorCount; return 0;
    case nv::cudaDevAttrMaxThreadsPerMultiProcessor: *value = in.maxThreadsPerMultiProcessor; return 0;
    case nv::cudaDevAttrWarpSize: *value = in.warpSize; return 0;
    case nv::cudaDevAttrMaxThreadsPerBlock: *value = in.maxThreadsPerBlock; return 0;
    case nv::cudaDevAttrMaxSharedMemoryPerBlock: *value = in.sharedMemPerBlock; return 0;
    case nv::cudaDevAttrMaxGridDimX: *value = in.maxGridSize[0]; return 0;
    case nv::cudaDevAttrComputeCapabilityMajor: *value = in.major; return 0;
    case nv::cudaDevAttrComputeCapabilityMinor: *value = in.minor; return 0;
    case nv::cudaDevAttrClockRate: *value = in.clockRate; return 0;
    case nv::cudaDevAttrMemoryClockRate: *value = in.memoryClockRate; return 0;
  }
  fprintf(stderr, "cuda_over_hip: no answer for device attribute %d\n", attribute);
  abort();
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

// c10 asserts that the lowest priority is 1 under USE_ROCM, and 0 otherwise.
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  const hipError_t status = hipDeviceGetStreamPriorityRange(least, greatest);
  --*least;
  return status;
}

int cudaStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
  return hipStreamGetCaptureInfo(stream, status, id);
}

int cudaFuncGetAttributes(nv::cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 1, 0; }

// The static launcher multiplies the warps by 32. Under USE_ROCM it multiplies them by the wave size.
int cuLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned lds, hipStream_t stream, void** parameters, void** extra) {
  hipDeviceProp_t device;
  if (const hipError_t status = current_properties(&device)) return status;
  return hipModuleLaunchKernel(function, gx, gy, gz, bx / 32 * device.warpSize, by, bz, lds, stream, parameters, extra);
}

int cuGetErrorString(hipError_t status, const char** text) { return *text = hipGetErrorString(status), 0; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function == nullptr;
  return 0;
}

// The one cuBLAS call that must say more than "success".
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

}  // extern "C"

// Under USE_ROCM, DLPack's kDLROCM is torch's `cuda`, and kDLCUDA is refused. These replace libtorch_cpu's two.
struct Device { int8_t type, index; };
struct DLDevice { int32_t type, index; };
constexpr int kCpu = 0, kCuda = 1, kDLCPU = 1, kDLROCM = 10;

Device from_dlpack(int, int8_t, void*) asm("_ZN2at21dlDeviceToTorchDeviceE12DLDeviceTypeaPv");
Device from_dlpack(int type, int8_t index, void*) {
  if (type == kDLROCM) return {kCuda, index};
  if (type == kDLCPU) return {kCpu, -1};
  fprintf(stderr, "cuda_over_hip: DLPack device type %d is not one of a ROCm build\n", type);
  abort();
}

DLDevice to_dlpack(Device) asm("_ZN2at21torchDeviceToDLDeviceEN3c106DeviceE");
DLDevice to_dlpack(Device device) {
  return device.type == kCuda ? DLDevice{kDLROCM, device.index} : DLDevice{kDLCPU, 0};
}
