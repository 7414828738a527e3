// HIP's device questions, answered from a profile.
//
// A worker on a ROCm build of torch loads this library before HIP, so these definitions win. They are
// the calls that c10's streams, ATen's device properties and AOTriton's check_gpu make while torch
// chooses an attention kernel, and that libraries make to size their launches. Apart from these and those
// of hip_launches.cpp, every call reaches the real runtime, which sees no device.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "hip.h"

namespace {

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
  kClockRate = 348,
  kMajor = 360,
  kMinor = 364,
  kMultiProcessorCount = 388,
  kIntegrated = 396,
  kComputeMode = 404,
  kConcurrentKernels = 576,
  kPciBusId = 584,
  kPciDeviceId = 588,
  kPciDomainId = 592,
  kMemoryClockRate = 608,
  kMemoryBusWidth = 612,
  kL2CacheSize = 616,
  kMaxThreadsPerMultiProcessor = 624,
  kSharedMemPerMultiprocessor = 640,
  kRegsPerMultiprocessor = 648,
  kIsMultiGpuBoard = 656,
  kCooperativeLaunch = 688,
  kSharedMemPerBlockOptin = 696,
  kGcnArchName = 1160,
  kMaxSharedMemoryPerMultiProcessor = 1416,
  kAsicRevision = 1468,
  kSize = 1472,
};
constexpr std::size_t kTextSize = 256;

// Each hipDeviceAttribute_t that is one of those properties.
constexpr struct {
  int attribute;
  std::size_t offset;
} kAttributes[] = {
    {5, kClockRate},
    {6, kComputeMode},
    {8, kConcurrentKernels},
    {10, kCooperativeLaunch},
    {16, kIntegrated},
    {17, kIsMultiGpuBoard},
    {19, kL2CacheSize},
    {23, kMajor},
    {26, kMaxThreadsDim},
    {27, kMaxThreadsDim + 4},
    {28, kMaxThreadsDim + 8},
    {29, kMaxGridSize},
    {30, kMaxGridSize + 4},
    {31, kMaxGridSize + 8},
    {56, kMaxThreadsPerBlock},
    {57, kMaxThreadsPerMultiProcessor},
    {59, kMemoryBusWidth},
    {60, kMemoryClockRate},
    {61, kMinor},
    {63, kMultiProcessorCount},
    {67, kPciBusId},
    {68, kPciDeviceId},
    {69, kPciDomainId},
    {71, kRegsPerBlock},
    {72, kRegsPerMultiprocessor},
    {74, kSharedMemPerBlock},
    {75, kSharedMemPerBlockOptin},
    {76, kSharedMemPerMultiprocessor},
    {87, kWarpSize},
    {10002, kMaxSharedMemoryPerMultiProcessor},
    {10012, kAsicRevision},
};
constexpr int kPciChipId = 10020;

char properties[kSize];
thread_local int current_device = 0;

template <typename T>
void put(std::size_t offset, T value) {
  std::memcpy(properties + offset, &value, sizeof value);
}

int check(int device) {
  if (gpu.count == 0) return kNoDevice;
  return device >= 0 && device < gpu.count ? kSuccess : kInvalidDevice;
}

template <typename T>
int reply(T* out, T value, int device) {
  const int status = out == nullptr ? kInvalidValue : check(device);
  return status == kSuccess ? ::reply(out, value) : status;
}

}  // namespace

TORCHEXT_EXPORT void torchext_set_device(const TorchextDevice* device) {
  std::memset(properties, 0, kSize);
  std::snprintf(properties + kName, kTextSize, "%s", device->name);
  std::snprintf(properties + kGcnArchName, kTextSize, "%s", device->arch);
  put<std::size_t>(kTotalGlobalMem, device->memory);
  for (const auto offset :
       {kSharedMemPerBlock, kSharedMemPerBlockOptin, kSharedMemPerMultiprocessor, kMaxSharedMemoryPerMultiProcessor}) {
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
  put(kClockRate, device->clock);
  put(kMemoryClockRate, device->memory_clock);
  put(kMemoryBusWidth, device->bus_width);
  put(kL2CacheSize, device->l2);
  put(kConcurrentKernels, 1);
  put(kCooperativeLaunch, 1);
  gpu = *device;
}

TORCHEXT_EXPORT int hipGetDeviceCount(int* count) {
  if (count == nullptr) return kInvalidValue;
  *count = gpu.count;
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

TORCHEXT_EXPORT int hipDeviceGetAttribute(int* out, int attribute, int device) {
  if (attribute == kPciChipId && gpu.chip_id != 0) return reply(out, gpu.chip_id, device);
  for (const auto& known : kAttributes) {
    if (known.attribute != attribute) continue;
    int value;  // the low half of a size_t serves
    std::memcpy(&value, properties + known.offset, sizeof value);
    return reply(out, value, device);
  }
  return kInvalidValue;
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
