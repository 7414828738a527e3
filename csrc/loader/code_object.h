// The reader of AMDGPU code objects. HIP is given no length with an image and trusts the offsets in it,
// so each table and section is checked to lie inside the bytes before HIP sees them.
#pragma once

#include <vector>

#include "bytes.h"

namespace torchext {

struct CodeObject {
  uint32_t flags = 0;        // e_flags: the processor and its settings
  uint32_t abi_version = 0;  // the code object's version, less 2
  Bytes text;
  Bytes comment;
  Bytes metadata;  // the AMDGPU note, in MessagePack
  std::vector<Bytes> undefined;  // the first few dynamic symbols that it uses and does not define
};

CodeObject read_code_object(Bytes code);

}  // namespace torchext
