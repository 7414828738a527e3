// What the files that stand in for HIP share.
#pragma once

#include "export.h"

// What the worker knows about its GPU. `_Device` in native.py mirrors it.
struct TorchextDevice {
  const char* name;
  const char* arch;
  long long memory;
  int count, major, minor, compute_units, lds, wave_size, registers, threads_per_unit, threads_per_block;
  int l2, clock, memory_clock, bus_width, chip_id;
};

// Its numbers. The two texts are not kept.
inline TorchextDevice gpu;

// hipError_t
constexpr int kSuccess = 0, kInvalidValue = 1, kNoDevice = 100, kInvalidDevice = 101, kFileNotFound = 301;

template <typename T>
int reply(T* out, T value) {
  if (out == nullptr) return kInvalidValue;
  *out = value;
  return kSuccess;
}
