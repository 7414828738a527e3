// Triton's argument types, and whether a signature fits a code object.
#pragma once

#include <vector>

#include "bundle.h"
#include "kernel_layout.h"

namespace torchext {

// "*fp32" or "i64", then what the code assumes of the value: ":16" a multiple of 16, ":2g" at most 2 GiB of storage.
struct ArgumentType {
  enum Kind { kPointer, kBool, kSigned, kUnsigned, kHalf, kBfloat, kFloat, kDouble };
  Kind kind;
  unsigned size;
  uint64_t multiple = 1;
  bool within_2gib = false;
};

// Throws TORCHEXT_BAD_ARGUMENT for a type that is not one kernel parameter, such as a tensor descriptor.
ArgumentType parse_type(const Argument& argument);

// The number of pointers that the kernel takes after `signature`. Throws TORCHEXT_BAD_BUNDLE if they disagree.
size_t count_hidden_arguments(const std::vector<Argument>& signature, const KernelLayout& layout);

}  // namespace torchext
