// The HIP runtime, bound with dlopen. Only the part of its ABI that is the same in HIP 6 and 7 is declared here.
#pragma once

#include <cstdint>
#include <string>

#include "error.h"

namespace torchext {

struct Device {
  int index;
  std::string name;
  std::string target_id;  // as the runtime reports it, so after HSA_OVERRIDE_GFX_VERSION
  uint64_t memory;
  uint64_t lds;
  int compute_units;
  int wave_size;
  int registers;
  int threads_per_unit;
  int threads_per_block;

  std::string label() const { return "GPU " + std::to_string(index) + " (" + target_id + ")"; }
};

class Hip {
 public:
  using Status = int;
  using LaunchFunction = Status (*)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                    unsigned lds, void* stream, void** parameters, void** extra);
  using CooperativeLaunchFunction = Status (*)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned,
                                               unsigned, unsigned lds, void* stream, void** parameters);

  // The process's runtime, opened at first use and never closed. A failure is not remembered.
  static const Hip& get();

  const std::string& path() const { return path_; }
  int version() const;
  int device_count() const;  // 0 where HIP answers "no device"
  int current_device() const;
  Device device(int index) const;

  // The address at which a GPU reaches `address`, or 0 if it cannot.
  uint64_t device_address(uint64_t address) const;

  // The error for a failed call. It clears HIP's own record of the failure, which torch would report as its own.
  Error failure(Status status, const char* call, std::string message) const;

  Status (*load_module)(void** module, const void* image);
  Status (*unload_module)(void* module);
  Status (*get_function)(void** function, void* module, const char* name);
  LaunchFunction launch;
  CooperativeLaunchFunction launch_cooperative;

 private:
  Hip();

  std::string path_;
  Status (*get_version_)(int*);
  Status (*get_device_count_)(int*);
  Status (*get_device_)(int*);
  Status (*get_properties_)(void*, int);
  Status (*get_pointer_attribute_)(void*, int, void*);
  Status (*get_last_error_)();
  const char* (*get_error_name_)(Status);
};

}  // namespace torchext
