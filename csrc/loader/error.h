// The loader's one exception: what failed, the evidence, and the next step.
#pragma once

#include <string>
#include <vector>

#include "torchext.h"

namespace torchext {

struct Error {
  torchext_status status;
  std::string message;
  std::vector<std::string> evidence = {};
  std::string hint = {};

  std::string text() const {
    std::string all = message;
    for (const std::string& line : evidence) all += "\n  " + line;
    return hint.empty() ? all : all + "\n  hint: " + hint;
  }
};

[[noreturn]] inline void bad_bundle(std::string message) { throw Error{TORCHEXT_BAD_BUNDLE, std::move(message)}; }

}  // namespace torchext
