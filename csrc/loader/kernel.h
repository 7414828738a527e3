// A fat kernel that can be launched. Every method may be called from any thread.
#pragma once

#include <sys/types.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "bundle.h"
#include "hip.h"
#include "signature.h"

namespace torchext {

using Grid = std::array<uint32_t, 3>;

// One slice, loaded on one GPU.
class Module {
 public:
  Module(const Bundle& bundle, Device device);

  const Device device;
  const Slice& slice;
  const size_t hidden_arguments;
  const std::string target;

  void* function() const { return function_; }

 private:
  struct Unload {
    pid_t owner;
    void operator()(void* module) const;
  };
  std::unique_ptr<void, Unload> handle_;
  void* function_ = nullptr;
};

class Kernel {
 public:
  explicit Kernel(std::string data);

  const Bundle& bundle() const { return bundle_; }
  const std::string& name() const { return name_; }
  const std::vector<ArgumentType>& types() const { return types_; }

  void check_argument_count(size_t count) const;
  Error bad_argument(size_t index, const std::string& problem, std::string hint = {}) const;

  // The slice for the calling thread's current GPU, loaded at first use.
  const Module& load();

  // `arguments` holds the address of each value in the signature. An empty grid launches nothing.
  void launch(const Module& module, Grid grid, void* stream, void* const* arguments, void* scratch) const;

 private:
  struct Slot {
    std::mutex loading;
    std::unique_ptr<Module> module;
  };

  void check_multiples(void* const* arguments) const;

  // HIP does not copy an image, so the bytes are declared first and outlive the modules.
  const std::string data_;
  const Bundle bundle_;
  const std::string name_;
  std::vector<ArgumentType> types_;
  std::mutex mutex_;
  std::map<int, Slot> slots_;
};

}  // namespace torchext
