#include "kernel.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "target_id.h"

namespace torchext {
namespace {

// Triton ends a kernel's parameters with its global scratch and then its profiler's.
constexpr size_t kKnownHiddenArguments = 2;

std::vector<std::string> slices_on_offer(const Bundle& bundle, const Device& device) {
  size_t width = 0;
  for (const Slice& slice : bundle.slices) width = std::max(width, slice.target.size());
  std::vector<std::string> lines;
  for (const Slice& slice : bundle.slices) {
    std::string line(slice.target);
    line.resize(width + 3, ' ');
    lines.push_back(line + mismatch(slice.target, device.target_id).value_or("fits this GPU"));
  }
  if (lines.empty()) lines.push_back("it has no slices");
  return lines;
}

const Slice& select_slice(const Bundle& bundle, const Device& device) {
  std::vector<Bytes> targets;
  for (const Slice& slice : bundle.slices) targets.push_back(slice.target);
  if (auto index = select_target(targets, device.target_id)) return bundle.slices[*index];
  throw Error{TORCHEXT_NO_SLICE, std::string(bundle.name) + " has no code for " + device.label(),
              slices_on_offer(bundle, device),
              "build it with " + device.target_id.substr(0, device.target_id.find(':')) + " among its architectures"};
}

// Checks all that HIP takes on trust, and returns the number of hidden arguments.
size_t check_slice(const Bundle& bundle, const Slice& slice, const Device& device) {
  const Launch& launch = slice.launch;
  KernelLayout layout;
  size_t hidden;
  try {
    layout = read_kernel_layout(slice.code, launch.symbol);
    if (mismatch(layout.target, device.target_id)) bad_bundle("its code is for " + std::string(layout.target));
    if (layout.wave_size != launch.wave_size || launch.warps * launch.wave_size > layout.max_workgroup_size) {
      bad_bundle("its code was built for another workgroup than its launch values describe");
    }
    hidden = count_hidden_arguments(bundle.signature, layout);
    if (hidden > kKnownHiddenArguments || (launch.scratch && !hidden)) {
      bad_bundle("its code takes " + std::to_string(hidden) + " pointers after those of its signature, and " +
                 "the loader knows two: global scratch and profile scratch");
    }
  } catch (Error& error) {
    error.evidence.insert(error.evidence.begin(), error.message);
    error.message = "the " + std::string(slice.target) + " slice of " + std::string(bundle.name) + " is unusable";
    error.hint = "build the kernel again";
    throw;
  }
  if (layout.static_lds > device.lds || launch.lds > device.lds - layout.static_lds) {
    throw Error{TORCHEXT_NO_SLICE,
                std::string(bundle.name) + " does not fit " + device.label(),
                {"it needs " + std::to_string(layout.static_lds + launch.lds) + " bytes of LDS, and the GPU has " +
                 std::to_string(device.lds)},
                "build it with smaller blocks or fewer stages"};
  }
  return hidden;
}

std::string describe(Grid grid) {
  return "(" + std::to_string(grid[0]) + ", " + std::to_string(grid[1]) + ", " + std::to_string(grid[2]) + ")";
}

}  // namespace

Module::Module(const Bundle& bundle, Device gpu)
    : device(std::move(gpu)),
      slice(select_slice(bundle, device)),
      hidden_arguments(check_slice(bundle, slice, device)),
      target(slice.target),
      handle_(nullptr, Unload{getpid()}) {
  const Hip& hip = Hip::get();
  auto check = [&](Hip::Status status, const char* call) {
    if (!status) return;
    Error error = hip.failure(status, call, "HIP cannot load " + std::string(bundle.name) + " on " + device.label());
    for (std::string& line : slices_on_offer(bundle, device)) error.evidence.push_back(std::move(line));
    error.hint = "torchext doctor --run tests this node";
    throw error;
  };
  // HIP gets the one checked code object, from memory. Loading by path would hold a descriptor per module.
  void* module = nullptr;
  check(hip.load_module(&module, slice.code.data()), "hipModuleLoadData");
  handle_.reset(module);
  check(hip.get_function(&function_, module, std::string(slice.launch.symbol).c_str()), "hipModuleGetFunction");
}

void Module::Unload::operator()(void* module) const {
  if (getpid() == owner) Hip::get().unload_module(module);  // a forked child cannot use its parent's runtime
}

Kernel::Kernel(std::string data) : data_(std::move(data)), bundle_(read_bundle(data_)), name_(bundle_.name) {
  if (bundle_.foreign) {
    throw Error{TORCHEXT_BAD_BUNDLE,
                "this bundle was written by another tool, and cannot be launched",
                {"it does not state its workgroup size, its dynamic LDS or its signature"},
                "build it with torchext.compile_kernel or torchext.compile_llvm_ir"};
  }
  for (const Argument& argument : bundle_.signature) types_.push_back(parse_type(argument));
}

void Kernel::check_argument_count(size_t count) const {
  if (count == types_.size()) return;
  std::string signature;
  for (const Argument& argument : bundle_.signature) {
    signature += (signature.empty() ? "" : ", ") + std::string(argument.name) + ": " + std::string(argument.type);
  }
  throw Error{TORCHEXT_BAD_ARGUMENT,
              name_ + " takes " + std::to_string(types_.size()) + " arguments, and was given " + std::to_string(count),
              {name_ + "(" + signature + ")"},
              "leave out constexprs and scratch pointers"};
}

Error Kernel::bad_argument(size_t index, const std::string& problem, std::string hint) const {
  const Argument& argument = bundle_.signature[index];
  std::string subject = "the argument " + std::string(argument.name) + " (" + std::string(argument.type) + ")";
  return {TORCHEXT_BAD_ARGUMENT, subject + " of " + name_ + " " + problem, {}, std::move(hint)};
}

const Module& Kernel::load() {
  const Hip& hip = Hip::get();
  const int index = hip.current_device();
  std::unique_lock all(mutex_);
  Slot& slot = slots_[index];
  all.unlock();  // one GPU's load does not hold up launches on the others
  std::lock_guard one(slot.loading);
  if (!slot.module) slot.module = std::make_unique<Module>(bundle_, hip.device(index));
  return *slot.module;
}

void Kernel::check_multiples(void* const* arguments) const {
  for (size_t i = 0; i < types_.size(); ++i) {
    const ArgumentType& type = types_[i];
    if (type.multiple == 1) continue;
    uint64_t value = 0;
    std::memcpy(&value, arguments[i], type.size);
    // The multiples are powers of two, so the low bits decide for negative values too.
    if (value % type.multiple) {
      throw bad_argument(i, "is not a multiple of " + std::to_string(type.multiple) + ", which its code assumes",
                         "pass an aligned value, or build the kernel without that assumption");
    }
  }
}

void Kernel::launch(const Module& module, Grid grid, void* stream, void* const* arguments, void* scratch) const {
  if (!grid[0] || !grid[1] || !grid[2]) return;
  const Launch& values = module.slice.launch;
  const uint32_t block = values.warps * values.wave_size;
  // A dispatch packet counts threads in 32 bits.
  if (uint64_t{grid[0]} * block > UINT32_MAX) {
    throw Error{TORCHEXT_BAD_ARGUMENT, "the grid " + describe(grid) + " is too large for " + name_,
                {"with " + std::to_string(block) + " threads a program, the first axis ends at " +
                 std::to_string(UINT32_MAX / block)}};
  }
  if (values.scratch && (!scratch || reinterpret_cast<uintptr_t>(scratch) % values.scratch_align)) {
    throw Error{TORCHEXT_BAD_ARGUMENT, name_ + " needs " + std::to_string(values.scratch) +
                                           " bytes of scratch a program, aligned to " +
                                           std::to_string(values.scratch_align)};
  }
  check_multiples(arguments);

  void* hidden[kKnownHiddenArguments] = {values.scratch ? scratch : nullptr, nullptr};
  std::vector<void*> parameters;
  parameters.reserve(types_.size() + module.hidden_arguments);
  parameters.insert(parameters.end(), arguments, arguments + types_.size());
  for (size_t i = 0; i < module.hidden_arguments; ++i) parameters.push_back(&hidden[i]);

  const Hip& hip = Hip::get();
  const auto [x, y, z] = grid;
  Hip::Status status =
      values.cooperative
          ? hip.launch_cooperative(module.function(), x, y, z, block, 1, 1, values.lds, stream, parameters.data())
          : hip.launch(module.function(), x, y, z, block, 1, 1, values.lds, stream, parameters.data(), nullptr);
  if (!status) return;
  Error error = hip.failure(status, values.cooperative ? "hipModuleLaunchCooperativeKernel" : "hipModuleLaunchKernel",
                            "HIP cannot launch " + name_ + " on " + module.device.label());
  error.evidence.push_back("slice " + module.target + ", grid " + describe(grid) + ", " + std::to_string(block) +
                           " threads, " + std::to_string(values.lds) + " bytes of dynamic LDS");
  throw error;
}

}  // namespace torchext
