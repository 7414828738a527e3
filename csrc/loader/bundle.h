// The reader of .hipfb files. Its results point into the bytes that it was given.
//
// A .hipfb is an uncompressed clang offload bundle. Numbers are little-endian and 64 bits wide:
//
//   "__CLANG_OFFLOAD_BUNDLE__"  count  { offset  size  id_length  id } * count   ...contents...
//
// An entry with the ID hipv4-amdgcn-amd-amdhsa--TARGET holds a code object. The host entry, which HIP
// ignores, holds UTF-8 lines of tab-separated fields. Unknown lines and extra fields are skipped:
//
//   torchext  1
//   name      NAME
//   argument  NAME  TYPE                                                          for each, in order
//   slice     TARGET  SYMBOL  WARPS  WAVE_SIZE  LDS  SCRATCH  SCRATCH_ALIGN  COOPERATIVE    for each
//   notes     JSON                                                         not needed for a launch
#pragma once

#include <vector>

#include "bytes.h"

namespace torchext {

constexpr uint64_t kMaxBundleBytes = 256 << 20;
constexpr uint64_t kMaxEntries = 64;
constexpr uint64_t kMaxIdBytes = 256;
constexpr uint64_t kMaxArguments = 4096;

struct Launch {
  Bytes symbol;
  uint32_t warps = 0;
  uint32_t wave_size = 0;
  uint32_t lds = 0;
  uint32_t scratch = 0;
  uint32_t scratch_align = 1;
  bool cooperative = false;
};

struct Slice {
  Bytes target;
  Bytes code;
  Launch launch;
};

struct Argument {
  Bytes name;
  Bytes type;
};

struct Bundle {
  bool foreign = true;  // written by another tool: only the slices' targets and code are known
  Bytes name;
  std::vector<Argument> signature;
  std::vector<Slice> slices;
  Bytes notes;
};

void check_bundle_size(uint64_t size);
Bundle read_bundle(Bytes data);

}  // namespace torchext
