// ROCm's rules for which code object runs on which GPU. Nothing here touches hardware.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bytes.h"

namespace torchext {

// Why code for `target` cannot run on `device` (gfx942:sramecc+:xnack-), or nothing if it can.
std::optional<std::string> mismatch(Bytes target, Bytes device);

// The best of `targets` for `device`: its own processor before a generic one, then the most settings named.
std::optional<size_t> select_target(const std::vector<Bytes>& targets, Bytes device);

}  // namespace torchext
