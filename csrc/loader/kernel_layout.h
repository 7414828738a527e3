// What a code object's own metadata says about launching one of its kernels.
#pragma once

#include <vector>

#include "bytes.h"

namespace torchext {

struct Parameter {
  uint64_t size = 0;
  bool pointer = false;
};

struct KernelLayout {
  Bytes target;
  uint64_t static_lds = 0;
  uint64_t wave_size = 0;
  uint64_t max_workgroup_size = 0;
  std::vector<Parameter> parameters;  // those that HIP reads from kernelParams, not those that it fills in
};

KernelLayout read_kernel_layout(Bytes code, Bytes symbol);

}  // namespace torchext
