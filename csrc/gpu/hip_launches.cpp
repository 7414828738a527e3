// What a library built by hipcc calls when it is loaded, and to launch a kernel. Nothing runs.
//
// The C calling conventions let a function leave out the arguments that follow the last one it reads.

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hip.h"

namespace {

struct Dim3 {
  unsigned x, y, z;
};

// What `kernel<<<...>>>` hands to the kernel's stub.
thread_local struct {
  Dim3 grid, block;
  std::size_t lds;
  void* stream;
} configuration;

// Every fat binary, module and function is this one, and its address is their handle.
void* everything = nullptr;

int give_handle(void** out) { return reply<void*>(out, &everything); }

// hipFuncAttributes
struct Attributes {
  int binary_version, cache_mode;
  std::size_t constant_bytes, local_bytes;
  int most_dynamic_lds, most_threads, registers, carveout, ptx_version;
  std::size_t lds;
};

// A kernel's registers and static LDS are not known, so they limit nothing.
int count_blocks(int* blocks, int threads, std::size_t lds) {
  if (threads <= 0 || gpu.wave_size == 0) return kInvalidValue;
  if (threads > gpu.threads_per_block) return reply(blocks, 0);
  const int waves = (threads + gpu.wave_size - 1) / gpu.wave_size;
  const int by_threads = gpu.threads_per_unit / gpu.wave_size / waves;
  return reply(blocks, lds == 0 ? by_threads : std::min(by_threads, static_cast<int>(gpu.lds / lds)));
}

int suggest_block(int* grid, int* block, std::size_t lds, int limit) {
  const int threads = limit > 0 ? std::min(limit, gpu.threads_per_block) : gpu.threads_per_block;
  int blocks = 0;
  if (const int status = count_blocks(&blocks, threads, lds)) return status;
  return reply(grid, blocks * gpu.compute_units) | reply(block, threads);
}

// The virtual GPU's addresses start where memory.py says, outside every address space.
bool is_on_host(const void* address) { return address != nullptr && reinterpret_cast<std::uintptr_t>(address) >> 60 == 0; }

int fill(void* target, int byte, std::size_t size) {
  if (is_on_host(target)) std::memset(target, byte, size);
  return kSuccess;
}

// What is read from the GPU is zeros, as it is in Python.
int copy(void* target, const void* source, std::size_t size) {
  if (!is_on_host(source)) return fill(target, 0, size);
  if (is_on_host(target)) std::memmove(target, source, size);
  return kSuccess;
}

}  // namespace

#define SUCCEEDS(name) \
  TORCHEXT_EXPORT int name() { return kSuccess; }

// Loading.
TORCHEXT_EXPORT void** __hipRegisterFatBinary() { return &everything; }
TORCHEXT_EXPORT void __hipRegisterManagedVar(void* /*binary*/, void** pointer, void* initial) { *pointer = initial; }
SUCCEEDS(__hipRegisterFunction)
SUCCEEDS(__hipRegisterVar)
SUCCEEDS(__hipRegisterSurface)
SUCCEEDS(__hipRegisterTexture)
SUCCEEDS(__hipUnregisterFatBinary)

TORCHEXT_EXPORT int hipModuleLoad(void** module, const char* path) {
  if (path == nullptr) return kInvalidValue;
  return access(path, R_OK) == 0 ? give_handle(module) : kFileNotFound;
}
TORCHEXT_EXPORT int hipModuleLoadData(void** module) { return give_handle(module); }
TORCHEXT_EXPORT int hipModuleLoadDataEx(void** module) { return give_handle(module); }
TORCHEXT_EXPORT int hipModuleGetFunction(void** function) { return give_handle(function); }
TORCHEXT_EXPORT int hipGetFuncBySymbol(void** function) { return give_handle(function); }
SUCCEEDS(hipModuleUnload)

// Questions about a kernel.
TORCHEXT_EXPORT int hipFuncGetAttributes(Attributes* out) {
  return reply(out, {gpu.major * 10 + gpu.minor, 0, 0, 0, gpu.lds, gpu.threads_per_block, 0, 0, 0, 0});
}
TORCHEXT_EXPORT int hipFuncGetAttribute(int* value, int attribute) {
  constexpr int kMostThreads = 0, kBinaryVersion = 6, kMostDynamicLds = 8, kCount = 10;  // hipFunction_attribute
  if (attribute < 0 || attribute >= kCount) return kInvalidValue;
  if (attribute == kBinaryVersion) return reply(value, gpu.major * 10 + gpu.minor);
  return reply(value, attribute == kMostThreads ? gpu.threads_per_block : attribute == kMostDynamicLds ? gpu.lds : 0);
}
SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipFuncSetCacheConfig)
SUCCEEDS(hipFuncSetSharedMemConfig)

#define COUNTS_BLOCKS(name)                                                                  \
  TORCHEXT_EXPORT int name(int* blocks, const void* /*kernel*/, int threads, std::size_t lds) { \
    return count_blocks(blocks, threads, lds);                                               \
  }
COUNTS_BLOCKS(hipOccupancyMaxActiveBlocksPerMultiprocessor)
COUNTS_BLOCKS(hipOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
COUNTS_BLOCKS(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor)
COUNTS_BLOCKS(hipModuleOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)

#define SUGGESTS_BLOCK(name)                                                                            \
  TORCHEXT_EXPORT int name(int* grid, int* block, const void* /*kernel*/, std::size_t lds, int limit) { \
    return suggest_block(grid, block, lds, limit);                                                      \
  }
SUGGESTS_BLOCK(hipOccupancyMaxPotentialBlockSize)
SUGGESTS_BLOCK(hipModuleOccupancyMaxPotentialBlockSize)
SUGGESTS_BLOCK(hipModuleOccupancyMaxPotentialBlockSizeWithFlags)

// Launching.
TORCHEXT_EXPORT int __hipPushCallConfiguration(Dim3 grid, Dim3 block, std::size_t lds, void* stream) {
  configuration = {grid, block, lds, stream};
  return kSuccess;
}
TORCHEXT_EXPORT int __hipPopCallConfiguration(Dim3* grid, Dim3* block, std::size_t* lds, void** stream) {
  const auto& pushed = configuration;
  return reply(grid, pushed.grid) | reply(block, pushed.block) | reply(lds, pushed.lds) | reply(stream, pushed.stream);
}
SUCCEEDS(hipLaunchKernel)
SUCCEEDS(hipLaunchKernel_spt)
SUCCEEDS(hipLaunchCooperativeKernel)
SUCCEEDS(hipExtLaunchKernel)
SUCCEEDS(hipModuleLaunchKernel)
SUCCEEDS(hipModuleLaunchCooperativeKernel)
SUCCEEDS(hipExtModuleLaunchKernel)
// HIP also exports that one with C++ linkage.
SUCCEEDS(_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j)

SUCCEEDS(hipDeviceSynchronize)
SUCCEEDS(hipStreamSynchronize)
TORCHEXT_EXPORT int hipStreamIsCapturing(void* /*stream*/, int* status) { return reply(status, 0); }

// The real runtime would report its own lack of a device here, after calls that succeeded with us.
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipPeekAtLastError)
SUCCEEDS(hipExtGetLastError)

// Memory.
#define COPIES(name) \
  TORCHEXT_EXPORT int name(void* target, const void* source, std::size_t size) { return copy(target, source, size); }
COPIES(hipMemcpy)
COPIES(hipMemcpyAsync)
COPIES(hipMemcpyWithStream)
COPIES(hipMemcpyDtoH)
COPIES(hipMemcpyDtoHAsync)
SUCCEEDS(hipMemcpyHtoD)
SUCCEEDS(hipMemcpyHtoDAsync)
SUCCEEDS(hipMemcpyDtoD)
SUCCEEDS(hipMemcpyDtoDAsync)
SUCCEEDS(hipMemcpyToSymbol)
SUCCEEDS(hipMemcpyToSymbolAsync)

TORCHEXT_EXPORT int hipMemset(void* target, int byte, std::size_t size) { return fill(target, byte, size); }
TORCHEXT_EXPORT int hipMemsetAsync(void* target, int byte, std::size_t size) { return fill(target, byte, size); }
SUCCEEDS(hipMemsetD8)
SUCCEEDS(hipMemsetD8Async)
SUCCEEDS(hipMemsetD16)
SUCCEEDS(hipMemsetD16Async)
SUCCEEDS(hipMemsetD32)
SUCCEEDS(hipMemsetD32Async)
SUCCEEDS(hipMemset2D)
SUCCEEDS(hipMemset2DAsync)
