// HIP's device questions, answered from a profile.
//
// A worker on a ROCm build of torch loads this library before HIP, so these definitions win. They are
// the calls that c10's streams, ATen's device properties and AOTriton's check_gpu make while torch
// chooses an attention kernel. Every other call reaches the real runtime, which sees no device.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "export.h"

// What the worker knows about its GPU. `_Device` in native.py mirrors it.
struct TorchextDevice {
  const char* name;
  const char* arch;
  std::int64_t memory;
  int count, major, minor, compute_units, lds, wave_size, registers, threads_per_unit, threads_per_block;
};

namespace {

// hipError_t
constexpr int kSuccess = 0, kInvalidValue = 1, kNoDevice = 100, kInvalidDevice = 101;

// Byte offsets in hipDeviceProp_tR0600, the layout of every HIP since 6.0.
enum Offset : std::size_t {
  kName = 0,
  kTotalGlobalMem = 288,
  kSharedMemPerBlock = 296,
  kRegsPerBlock = 304,
  kWarpSize = 308,
  kMaxThreadsPerBlock = 320,
  kMaxThreadsDim = 324,
  kMaxGridSize = 336,
  kMajor = 360,
  kMinor = 364,
  kMultiProcessorCount = 388,
  kMaxThreadsPerMultiProcessor = 624,
  kSharedMemPerMultiprocessor = 640,
  kRegsPerMultiprocessor = 648,
  kGcnArchName = 1160,
  kMaxSharedMemoryPerMultiProcessor = 1416,
  kSize = 1472,
};
constexpr std::size_t kTextSize = 256;

char properties[kSize];
int device_count = 0;
thread_local int current_device = 0;

template <typename T>
void put(std::size_t offset, T value) {
  std::memcpy(properties + offset, &value, sizeof value);
}

int check(int device) {
  if (device_count == 0) return kNoDevice;
  return device >= 0 && device < device_count ? kSuccess : kInvalidDevice;
}

template <typename T>
int reply(T* out, T value, int device) {
  if (out == nullptr) return kInvalidValue;
  const int status = check(device);
  if (status == kSuccess) *out = value;
  return status;
}

}  // namespace

TORCHEXT_EXPORT void torchext_set_device(const TorchextDevice* device) {
  std::memset(properties, 0, kSize);
  std::snprintf(properties + kName, kTextSize, "%s", device->name);
  std::snprintf(properties + kGcnArchName, kTextSize, "%s", device->arch);
  put<std::size_t>(kTotalGlobalMem, device->memory);
  for (const auto offset : {kSharedMemPerBlock, kSharedMemPerMultiprocessor, kMaxSharedMemoryPerMultiProcessor}) {
    put<std::size_t>(offset, device->lds);
  }
  put(kRegsPerBlock, device->registers);
  put(kRegsPerMultiprocessor, device->registers);
  put(kWarpSize, device->wave_size);
  put(kMaxThreadsPerBlock, device->threads_per_block);
  for (std::size_t axis = 0; axis < 3; ++axis) {
    put(kMaxThreadsDim + axis * sizeof(int), device->threads_per_block);
    put<int>(kMaxGridSize + axis * sizeof(int), axis == 0 ? INT32_MAX : 65536);
  }
  put(kMajor, device->major);
  put(kMinor, device->minor);
  put(kMultiProcessorCount, device->compute_units);
  put(kMaxThreadsPerMultiProcessor, device->threads_per_unit);
  device_count = device->count;
}

TORCHEXT_EXPORT int hipGetDeviceCount(int* count) {
  if (count == nullptr) return kInvalidValue;
  *count = device_count;
  return check(0);
}

TORCHEXT_EXPORT int hipGetDevice(int* device) { return reply(device, current_device, current_device); }

TORCHEXT_EXPORT int hipSetDevice(int device) { return reply(&current_device, device, device); }

TORCHEXT_EXPORT int hipStreamGetDevice(void* /*stream*/, int* device) { return hipGetDevice(device); }

TORCHEXT_EXPORT int hipGetDevicePropertiesR0600(void* out, int device) {
  if (out == nullptr) return kInvalidValue;
  const int status = check(device);
  if (status != kSuccess) return status;
  std::memcpy(out, properties, kSize);
  return kSuccess;
}

TORCHEXT_EXPORT int hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 1;
  if (greatest != nullptr) *greatest = -1;
  return check(current_device);
}

TORCHEXT_EXPORT int hipDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  const int status = reply(flags, 0U, device);
  return status == kSuccess ? reply(active, 1, device) : status;
}

// The real runtime would report its own lack of a device here, after calls that succeeded above.
TORCHEXT_EXPORT int hipGetLastError() { return kSuccess; }
