#include "hip.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <memory>
#include <vector>

#include "bytes.h"

namespace torchext {
namespace {

constexpr Hip::Status kNoDevice = 100;
constexpr int kAttributeDevicePointer = 3;
constexpr const char* kVariable = "TORCHEXT_HIP_LIBRARY";

struct CloseLibrary {
  void operator()(void* handle) const { dlclose(handle); }
};
using Library = std::unique_ptr<void, CloseLibrary>;

std::string variable(const char* name) {
  const char* set = std::getenv(name);
  std::string value = set ? set : "";
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  return value.erase(0, value.find_first_not_of(" \t\r\n"));
}

std::string already_mapped() {
  const char* found = "";
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* result) {
        Bytes path = info->dlpi_name;
        // Wheels that carry their own copy may put a hash in its name.
        if (!starts_with(path.substr(path.rfind('/') + 1), "libamdhip64")) return 0;
        *static_cast<const char**>(result) = info->dlpi_name;
        return 1;
      },
      &found);
  return found;
}

// Streams and memory belong to one copy of the runtime, so a copy that the process has comes before any search.
std::vector<std::string> candidates() {
  for (std::string only : {variable(kVariable), already_mapped(), variable("TRITON_LIBHIP_PATH")}) {
    if (!only.empty()) return {only};
  }
  std::vector<std::string> directories = {""};
  for (std::string root : {variable("HIP_PATH"), variable("ROCM_PATH"), std::string("/opt/rocm")}) {
    if (!root.empty()) directories.push_back(root + "/lib/");
  }
  std::vector<std::string> paths;
  for (const std::string& directory : directories) {
    for (const char* suffix : {"", ".7", ".6"}) paths.push_back(directory + "libamdhip64.so" + suffix);
  }
  return paths;
}

Library open_library() {
  const std::vector<std::string> paths = candidates();
  std::vector<std::string> evidence;
  for (const std::string& path : paths) {
    if (Library library{dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE)}) return library;
    std::string reason = dlerror();
    const bool absent = starts_with(reason, path + ": cannot open shared object file");
    if (!absent || paths.size() == 1) evidence.push_back(reason);
  }
  if (paths.size() > 1) {
    evidence.push_back("looked for libamdhip64.so on the library path and under HIP_PATH, ROCM_PATH and /opt/rocm");
  }
  throw Error{TORCHEXT_NO_HIP, "cannot load the HIP runtime", evidence,
              std::string("install ROCm, or set ") + kVariable + " to the path of libamdhip64.so"};
}

}  // namespace

const Hip& Hip::get() {
  // Never destroyed: kernels may be closed by other objects' destructors at exit.
  static const Hip* hip = new Hip;
  return *hip;
}

Hip::Hip() {
  Library library = open_library();
  link_map* map = nullptr;
  if (dlinfo(library.get(), RTLD_DI_LINKMAP, &map) == 0) path_ = map->l_name;
  auto bind = [&](auto& function, const char* name) {
    void* address = dlsym(library.get(), name);
    if (!address) {
      throw Error{TORCHEXT_NO_HIP, path_ + " is not HIP 6 or newer", {std::string("it lacks ") + name},
                  std::string("set ") + kVariable + " to the path of a newer libamdhip64.so"};
    }
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  bind(get_properties_, "hipGetDevicePropertiesR0600");
  bind(get_version_, "hipRuntimeGetVersion");
  bind(get_device_count_, "hipGetDeviceCount");
  bind(get_device_, "hipGetDevice");
  bind(get_pointer_attribute_, "hipPointerGetAttribute");
  bind(get_last_error_, "hipGetLastError");
  bind(get_error_name_, "hipGetErrorName");
  bind(load_module, "hipModuleLoadData");
  bind(unload_module, "hipModuleUnload");
  bind(get_function, "hipModuleGetFunction");
  bind(launch, "hipModuleLaunchKernel");
  bind(launch_cooperative, "hipModuleLaunchCooperativeKernel");
}

Error Hip::failure(Status status, const char* call, std::string message) const {
  get_last_error_();
  const char* name = get_error_name_(status);
  std::string answer = std::string(call) + " returned " + std::to_string(status) + " (" + (name ? name : "?") + ")";
  if (status != kNoDevice) return {TORCHEXT_HIP_ERROR, std::move(message), {answer}};
  return {TORCHEXT_NO_DEVICE, "HIP finds no AMD GPU", {answer, "the runtime is " + path_},
          "check that /dev/kfd and /dev/dri are accessible, and that HIP_VISIBLE_DEVICES hides nothing"};
}

int Hip::version() const {
  int version = 0;
  if (get_version_(&version)) get_last_error_();  // without a GPU, some releases do not tell
  return version;
}

int Hip::device_count() const {
  int count = 0;
  Status status = get_device_count_(&count);
  if (!status) return count;
  Error error = failure(status, "hipGetDeviceCount", "HIP cannot count the GPUs");
  if (status != kNoDevice) throw error;
  return 0;
}

int Hip::current_device() const {
  int index = 0;
  if (Status status = get_device_(&index)) throw failure(status, "hipGetDevice", "HIP has no current GPU");
  return index;
}

Device Hip::device(int index) const {
  // hipDeviceProp_tR0600. The suffix names the layout, so these offsets cannot change under this symbol.
  alignas(8) char buffer[1472] = {};
  if (Status status = get_properties_(buffer, index)) {
    throw failure(status, "hipGetDeviceProperties", "HIP cannot describe GPU " + std::to_string(index));
  }
  const Bytes properties(buffer, sizeof buffer);
  auto wide = [&](size_t offset) { return little_endian(properties, offset, 8, "a property"); };
  auto number = [&](size_t offset) { return static_cast<int>(little_endian(properties, offset, 4, "a property")); };
  auto text = [&](size_t offset) {
    Bytes field = properties.substr(offset, 256);
    return std::string(next_field(field, '\0'));
  };
  Device device;
  device.index = index;
  device.name = text(0);
  device.memory = wide(288);               // totalGlobalMem
  device.lds = wide(296);                  // sharedMemPerBlock
  device.wave_size = number(308);          // warpSize
  device.threads_per_block = number(320);  // maxThreadsPerBlock
  device.compute_units = number(388);      // multiProcessorCount
  device.threads_per_unit = number(624);   // maxThreadsPerMultiProcessor
  device.registers = number(648);          // regsPerMultiprocessor
  device.target_id = text(1160);           // gcnArchName
  return device;
}

uint64_t Hip::device_address(uint64_t address) const {
  void* mapped = nullptr;
  if (get_pointer_attribute_(&mapped, kAttributeDevicePointer, reinterpret_cast<void*>(address))) {
    get_last_error_();
    return 0;
  }
  return reinterpret_cast<uint64_t>(mapped);
}

}  // namespace torchext
