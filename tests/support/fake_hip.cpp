// A stand-in for libamdhip64 that records its calls and runs nothing. fake_hip.py builds it and reads the log.
// It is compiled against HIP's real headers, and shares no code with the loader that it tests.
#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

using std::string;

struct ihipModuleSymbol_t {
  ihipModule_t* module;
  string name;
  std::vector<size_t> argument_sizes;
  unsigned static_lds, max_threads, registers, private_bytes;
};

struct ihipModule_t {
  int id, device;
  const char* image;  // HIP does not copy it
  string copy;
  std::vector<ihipModuleSymbol_t> functions;
};

namespace {

struct Gpu {
  string target_id;
  int compute_units, registers;

  string processor() const { return target_id.substr(0, target_id.find(':')); }
  unsigned lds() const { return (processor() == "gfx1250" ? 320 : processor() == "gfx950" ? 160 : 64) << 10; }
};

string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

const std::vector<Gpu>& gpus() {
  static const auto* all = [] {
    auto* found = new std::vector<Gpu>;
    std::istringstream list(variable("FAKE_HIP_DEVICES"));
    for (Gpu gpu; list >> gpu.target_id >> gpu.compute_units >> gpu.registers;) {
      int major, minor, stepping;
      if (sscanf(variable("HSA_OVERRIDE_GFX_VERSION").c_str(), "%d.%d.%d", &major, &minor, &stepping) == 3) {
        char name[32];
        snprintf(name, sizeof name, "gfx%d%x%x", major, minor, stepping);
        gpu.target_id.replace(0, gpu.processor().size(), name);
      }
      found->push_back(gpu);
    }
    return found;
  }();
  return *all;
}

thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;
std::mutex mutex;
auto& allocations = *new std::map<char*, size_t>;
auto& stream_devices = *new std::map<hipStream_t, int>;
std::atomic<int> module_count{0}, gate{0};

string hex(const void* data, size_t size) {
  string text = "\"";
  for (size_t i = 0; i < size; ++i) {
    const unsigned char byte = static_cast<const unsigned char*>(data)[i];
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text + '"';
}

string field(const char* name, const string& json) { return string(",\"") + name + "\":" + json; }
string field(const char* name, uint64_t value) { return field(name, std::to_string(value)); }

// FAKE_HIP_FAIL=CALL=CODE makes one call fail. Every call ends here.
hipError_t answer(const char* call, hipError_t status, const string& fields = "") {
  static const string failing = variable("FAKE_HIP_FAIL"), log = variable("FAKE_HIP_LOG");
  if (!failing.empty() && failing.substr(0, failing.find('=')) == call) {
    status = hipError_t(std::stoi(failing.substr(failing.find('=') + 1)));
  }
  if (status) last_error = status;
  if (log.empty()) return status;
  string line = string("{\"name\":\"") + call + '"' + field("status", status) + field("pid", getpid()) +
                field("device", current) + fields + "}\n";
  int file = open(log.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (write(file, line.data(), line.size()) != ssize_t(line.size())) abort();
  close(file);
  return status;
}

hipError_t check_device(int index) {
  return gpus().empty() ? hipErrorNoDevice : size_t(index) >= gpus().size() ? hipErrorInvalidDevice : hipSuccess;
}

bool fits(const string& target, const Gpu& gpu) {
  std::istringstream parts(target);
  string part;
  if (!std::getline(parts, part, ':') || part != gpu.processor()) return false;
  while (std::getline(parts, part, ':')) {
    if (gpu.target_id.find(part) == string::npos) return false;
  }
  return true;
}

string target_of(const Elf64_Ehdr& elf) {
  std::map<int, string> names = {{0x30, "gfx908"},  {0x3f, "gfx90a"},  {0x4c, "gfx942"},  {0x4f, "gfx950"},
                                 {0x36, "gfx1030"}, {0x41, "gfx1100"}, {0x46, "gfx1101"}, {0x43, "gfx1150"},
                                 {0x4a, "gfx1151"}, {0x48, "gfx1200"}, {0x4e, "gfx1201"}, {0x49, "gfx1250"}};
  const char* sramecc[] = {"", "", ":sramecc-", ":sramecc+"};
  const char* xnack[] = {"", "", ":xnack-", ":xnack+"};
  return names[elf.e_flags & 0xff] + sramecc[elf.e_flags >> 10 & 3] + xnack[elf.e_flags >> 8 & 3];
}

// LLVM writes the metadata's keys in order, so a search for each is enough. A kernel ends at .wavefront_size.
void read_functions(ihipModule_t& module) {
  const string& data = module.copy;
  auto after = [&](const string& key, size_t from) {
    size_t at = data.find(char(0xa0 + key.size()) + key, from);
    return at == string::npos ? at : at + 1 + key.size();
  };
  auto number = [&](size_t at) {
    unsigned tag = uint8_t(data.at(at)), value = tag < 0x80 ? tag : 0;
    for (int i = 0; tag >= 0xcc && i < 1 << (tag - 0xcc); ++i) value = value << 8 | uint8_t(data.at(at + 1 + i));
    return value;
  };
  auto text = [&](size_t at) {
    unsigned tag = uint8_t(data.at(at));
    return tag == 0xd9 ? data.substr(at + 2, uint8_t(data.at(at + 1))) : data.substr(at + 1, tag & 0x1f);
  };
  for (size_t start = 0, end; (end = after(".wavefront_size", start)) != string::npos; start = end) {
    string symbol = text(after(".symbol", start));
    ihipModuleSymbol_t function = {&module, symbol.substr(0, symbol.size() - strlen(".kd"))};
    for (size_t at = start; (at = after(".size", at)) < end;) {
      if (text(after(".value_kind", at)).rfind("hidden_", 0)) function.argument_sizes.push_back(number(at));
    }
    function.static_lds = number(after(".group_segment_fixed_size", start));
    function.max_threads = number(after(".max_flat_workgroup_size", start));
    function.private_bytes = number(after(".private_segment_fixed_size", start));
    function.registers = number(after(".vgpr_count", start));
    module.functions.push_back(function);
  }
}

// Like HIP, this is given no length and trusts the offsets.
hipError_t find_code(const char*& image) {
  if (!strncmp(image, "CCOB", 4)) return hipErrorInvalidValue;
  if (!strncmp(image, "__CLANG_OFFLOAD_BUNDLE__", 24)) {
    const char *entry = image + 32, *chosen = nullptr;
    uint64_t count, fields[3];
    for (memcpy(&count, image + 24, 8); count--; entry += sizeof fields + fields[2]) {
      memcpy(fields, entry, sizeof fields);
      if (entry + sizeof fields + fields[2] > image + 4096) return hipErrorInvalidValue;
      string id(entry + sizeof fields, fields[2]);
      if (id.rfind("hip", 0) == 0 && fits(id.substr(id.find("--") + 2), gpus()[current])) chosen = image + fields[0];
    }
    if (!chosen) return hipErrorNoBinaryForGpu;
    image = chosen;
  }
  if (strncmp(image, ELFMAG, SELFMAG)) return hipErrorInvalidImage;
  return fits(target_of(*reinterpret_cast<const Elf64_Ehdr*>(image)), gpus()[current]) ? hipSuccess
                                                                                       : hipErrorNoBinaryForGpu;
}

hipError_t load(const char* call, hipModule_t* result, const void* given) {
  const char* image = static_cast<const char*>(given);
  hipError_t status = check_device(current);
  if (status || (status = find_code(image))) return answer(call, status);
  const auto& elf = *reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* module = *result = new ihipModule_t{++module_count, current, image};
  module->copy.assign(image, elf.e_shoff + elf.e_shnum * elf.e_shentsize);
  read_functions(*module);
  return answer(call, hipSuccess, field("module", module->id) + field("image", hex(image, module->copy.size())));
}

hipError_t launch(const char* call, hipFunction_t function, dim3 grid, dim3 block, unsigned lds, hipStream_t stream,
                  void** parameters, void** extra) {
  if (int held = 1; gate.compare_exchange_strong(held, 2)) {
    while (gate == 2) usleep(1000);
  }
  const ihipModule_t& module = *function->module;
  {
    std::lock_guard lock(mutex);
    const bool other_stream = stream_devices.count(stream) && stream_devices[stream] != current;
    if (module.device != current || other_stream) return answer(call, hipErrorInvalidHandle);
  }
  if ((parameters && extra) || lds + function->static_lds > gpus()[current].lds()) {
    return answer(call, hipErrorInvalidValue);
  }
  if (!grid.x || !grid.y || !grid.z) return answer(call, hipErrorInvalidConfiguration);
  if (block.x * block.y * block.z > function->max_threads) return answer(call, hipErrorLaunchFailure);
  static const bool recording = !variable("FAKE_HIP_LOG").empty();
  if (!recording) return answer(call, hipSuccess);
  if (memcmp(module.image, module.copy.data(), module.copy.size())) return answer(call, hipErrorIllegalAddress);

  string arguments;
  const char* packed = extra ? static_cast<const char*>(extra[1]) : nullptr;
  for (size_t i = 0, offset = 0; i < function->argument_sizes.size(); ++i) {
    const size_t size = function->argument_sizes[i];
    offset += -offset % std::min<size_t>(size, 8);
    arguments += (i ? "," : "") + hex(packed ? packed + offset : parameters[i], size);
    offset += size;
  }
  auto triple = [](dim3 d) {
    return "[" + std::to_string(d.x) + "," + std::to_string(d.y) + "," + std::to_string(d.z) + "]";
  };
  return answer(call, hipSuccess,
                field("module", module.id) + field("kernel", '"' + function->name + '"') + field("grid", triple(grid)) +
                    field("block", triple(block)) + field("lds", lds) + field("stream", uint64_t(stream)) +
                    field("arguments", "[" + arguments + "]"));
}

}  // namespace

extern "C" {

// 1 holds the next launch inside HIP, where the gate then reads 2; 0 lets it go. A negative state only reads.
int fakeHipGate(int state) { return state < 0 ? gate.load() : gate.exchange(state); }

hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, answer(__func__, hipSuccess); }
hipError_t hipDriverGetVersion(int* version) { return *version = HIP_VERSION, answer(__func__, hipSuccess); }
hipError_t hipGetDeviceCount(int* count) { return *count = gpus().size(), answer(__func__, check_device(0)); }
hipError_t hipGetDevice(int* index) { return *index = current, answer(__func__, check_device(current)); }
hipError_t hipDeviceSynchronize() { return answer(__func__, check_device(current)); }

hipError_t hipSetDevice(int index) {
  if (!check_device(index)) current = index;
  return answer(__func__, check_device(index));
}

hipError_t hipGetLastError() {
  hipError_t status = last_error;
  (void)answer(__func__, hipSuccess);
  last_error = hipSuccess;
  return status;
}

const char* hipGetErrorName(hipError_t status) {
  switch (status) {
#define NAME(status) case status: return #status;
    NAME(hipSuccess) NAME(hipErrorInvalidValue) NAME(hipErrorInvalidConfiguration) NAME(hipErrorNoDevice)
    NAME(hipErrorInvalidDevice) NAME(hipErrorInvalidImage) NAME(hipErrorNoBinaryForGpu) NAME(hipErrorInvalidHandle)
    NAME(hipErrorNotFound) NAME(hipErrorIllegalAddress) NAME(hipErrorLaunchFailure)
    default: return "hipErrorUnknown";
  }
}
const char* hipGetErrorString(hipError_t status) { return hipGetErrorName(status); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  if (hipError_t status = check_device(index)) return answer("hipGetDeviceProperties", status);
  const Gpu& gpu = gpus()[index];
  *properties = {};
  snprintf(properties->name, sizeof properties->name, "Test GPU %d", index);
  snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s", gpu.target_id.c_str());
  properties->totalGlobalMem = size_t{64} << 30;
  properties->sharedMemPerBlock = gpu.lds();
  properties->regsPerBlock = properties->regsPerMultiprocessor = gpu.registers;
  properties->warpSize = gpu.target_id.rfind("gfx9", 0) ? 32 : 64;
  properties->multiProcessorCount = gpu.compute_units;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = gpu.processor() == "gfx908" ? 2560 : 2048;
  properties->cooperativeLaunch = 1;
  const string digits = gpu.processor().substr(3);
  properties->major = std::stoi(digits.substr(0, digits.size() - 2));
  properties->minor = digits[digits.size() - 2] - '0';
  properties->sharedMemPerMultiprocessor = gpu.lds();
  properties->l2CacheSize = 4 << 20;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = axis ? 65536 : INT32_MAX;
  }
  return answer("hipGetDeviceProperties", hipSuccess);
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  std::lock_guard lock(mutex);
  stream_devices[*stream = reinterpret_cast<hipStream_t>(new char)] = current;
  return answer(__func__, hipSuccess, field("stream", uint64_t(*stream)));
}

hipError_t hipMalloc(void** address, size_t size) {
  if (hipError_t status = check_device(current)) return answer(__func__, status);
  if (posix_memalign(address, 256, size)) return answer(__func__, hipErrorOutOfMemory);
  std::lock_guard lock(mutex);
  allocations[static_cast<char*>(memset(*address, 0, size))] = size;
  return answer(__func__, hipSuccess, field("address", uint64_t(*address)) + field("size", size));
}

hipError_t hipFree(void* address) {
  std::lock_guard lock(mutex);
  if (!allocations.erase(static_cast<char*>(address))) return answer(__func__, hipErrorInvalidValue);
  free(address);
  return answer(__func__, hipSuccess, field("address", uint64_t(address)));
}

hipError_t hipMemcpy(void* to, const void* from, size_t size, hipMemcpyKind) {
  return memcpy(to, from, size), answer(__func__, hipSuccess);
}

// Every address passes for device memory, so that CPU tensors can be launched, unless FAKE_HIP_STRICT is set.
hipError_t hipPointerGetAttribute(void* result, hipPointer_attribute attribute, hipDeviceptr_t address) {
  static const bool strict = !variable("FAKE_HIP_STRICT").empty();
  std::lock_guard lock(mutex);
  auto next = allocations.upper_bound(static_cast<char*>(address));
  const bool known = next != allocations.begin() && address < std::prev(next)->first + std::prev(next)->second;
  if (attribute != HIP_POINTER_ATTRIBUTE_DEVICE_POINTER || (strict && !known)) {
    return answer(__func__, hipErrorInvalidValue);
  }
  return *static_cast<void**>(result) = address, answer(__func__, hipSuccess);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) { return load(__func__, module, image); }

hipError_t hipModuleLoadDataEx(hipModule_t* module, const void* image, unsigned, hipJitOption*, void**) {
  return load(__func__, module, image);
}

hipError_t hipModuleUnload(hipModule_t module) {
  const int id = module->id;
  delete module;
  return answer(__func__, hipSuccess, field("module", id));
}

hipError_t hipModuleGetFunction(hipFunction_t* result, hipModule_t module, const char* name) {
  for (ihipModuleSymbol_t& function : module->functions) {
    if (function.name == name) return *result = &function, answer(__func__, hipSuccess);
  }
  return answer(__func__, hipErrorNotFound);
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute attribute, hipFunction_t function) {
  switch (attribute) {
    case HIP_FUNC_ATTRIBUTE_NUM_REGS: *value = function->registers; break;
    case HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = function->private_bytes; break;
    case HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = function->static_lds; break;
    case HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = function->max_threads; break;
    default: return answer(__func__, hipErrorInvalidValue);
  }
  return answer(__func__, hipSuccess);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned lds, hipStream_t stream, void** parameters,
                                 void** extra) {
  return launch(__func__, function, {gx, gy, gz}, {bx, by, bz}, lds, stream, parameters, extra);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                            unsigned by, unsigned bz, unsigned lds, hipStream_t stream,
                                            void** parameters) {
  return launch(__func__, function, {gx, gy, gz}, {bx, by, bz}, lds, stream, parameters, nullptr);
}

#if HIP_VERSION_MAJOR >= 7
hipError_t hipDrvLaunchKernelEx(const HIP_LAUNCH_CONFIG* c, hipFunction_t function, void** parameters, void** extra) {
  return launch(__func__, function, {c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ},
                c->sharedMemBytes, c->hStream, parameters, extra);
}
#endif

// The rest is for torch's C++, whose own kernels are accepted and compute nothing. As in HIP, each call needs a GPU.
#define WITH_GPU(effect) \
  { return check_device(current) ? last_error = check_device(current) : (effect, hipSuccess); }

hipError_t hipPeekAtLastError() { return last_error; }
hipError_t hipCtxGetCurrent(hipCtx_t* context) WITH_GPU(*context = reinterpret_cast<hipCtx_t>(1))
hipError_t hipDevicePrimaryCtxGetState(int, unsigned* flags, int* active) WITH_GPU((*flags = 0, *active = 1))
hipError_t hipDeviceCanAccessPeer(int* can, int, int) WITH_GPU(*can = 0)
hipError_t hipMemGetInfo(size_t* unused, size_t* total) WITH_GPU(*unused = *total = size_t{64} << 30)
hipError_t hipHostMalloc(void** address, size_t size, unsigned) { return hipMalloc(address, size); }
hipError_t hipHostFree(void* address) { return hipFree(address); }
hipError_t hipMemsetAsync(void* to, int value, size_t size, hipStream_t) WITH_GPU(memset(to, value, size))
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind, hipStream_t)
    WITH_GPU(memcpy(to, from, size))

hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) WITH_GPU((*least = 1, *greatest = -1))
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned, int) WITH_GPU((void)hipStreamCreate(stream))
hipError_t hipStreamSynchronize(hipStream_t) WITH_GPU(0)
hipError_t hipStreamQuery(hipStream_t) WITH_GPU(0)
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) WITH_GPU(0)

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) WITH_GPU(*event = reinterpret_cast<hipEvent_t>(1))
hipError_t hipEventCreate(hipEvent_t* event) { return hipEventCreateWithFlags(event, 0); }
hipError_t hipEventRecord(hipEvent_t, hipStream_t) WITH_GPU(0)
hipError_t hipEventRecordWithFlags(hipEvent_t, hipStream_t, unsigned) WITH_GPU(0)
hipError_t hipEventQuery(hipEvent_t) WITH_GPU(0)
hipError_t hipEventSynchronize(hipEvent_t) WITH_GPU(0)
hipError_t hipEventDestroy(hipEvent_t) WITH_GPU(0)

// Everything is equally fast.
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t, hipEvent_t) {
  return *milliseconds = 10, answer(__func__, check_device(current));
}

// One stream captures at a time, and its graph is empty.
static hipStream_t capturing = nullptr;
static unsigned long long captures = 0;
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) WITH_GPU(0)
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) WITH_GPU((capturing = stream, ++captures))
hipError_t hipStreamEndCapture(hipStream_t, hipGraph_t* graph)
    WITH_GPU((capturing = nullptr, *graph = reinterpret_cast<hipGraph_t>(captures)))
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status)
    WITH_GPU(*status = stream && stream == capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone)
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
  if (id) *id = captures;
  return hipStreamIsCapturing(stream, status);
}
hipError_t hipGraphGetNodes(hipGraph_t, hipGraphNode_t*, size_t* count) WITH_GPU(*count = 1)
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* result, hipGraph_t graph, unsigned long long)
    WITH_GPU(*result = reinterpret_cast<hipGraphExec_t>(graph))
hipError_t hipGraphLaunch(hipGraphExec_t, hipStream_t) { return answer(__func__, check_device(current)); }
hipError_t hipGraphDestroy(hipGraph_t) WITH_GPU(0)
hipError_t hipGraphExecDestroy(hipGraphExec_t) WITH_GPU(0)

// Inductor's static launcher loads from a file.
hipError_t hipModuleLoad(hipModule_t* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return answer(__func__, hipErrorFileNotFound);
  const auto* image = new string(std::istreambuf_iterator<char>(file), {});
  return load(__func__, module, image->c_str());
}

hipError_t hipGetProcAddress(const char* name, void** function, int, uint64_t, hipDriverProcAddressQueryResult*) {
#define OFFER(call) if (!strcmp(name, #call)) *function = reinterpret_cast<void*>(call);
  *function = nullptr;
  OFFER(hipGetLastError) OFFER(hipGetErrorString) OFFER(hipGetDeviceProperties) OFFER(hipModuleLoadDataEx)
  OFFER(hipModuleUnload) OFFER(hipModuleGetFunction) OFFER(hipFuncGetAttribute)
  OFFER(hipModuleLaunchKernel) OFFER(hipModuleLaunchCooperativeKernel) OFFER(hipPointerGetAttribute)
#if HIP_VERSION_MAJOR >= 7
  OFFER(hipDrvLaunchKernelEx)
#endif
  return answer(__func__, gpus().empty() ? hipErrorNoDevice : *function ? hipSuccess : hipErrorInvalidValue);
}

}  // extern "C"

// What a library of hipcc's calls. As in HIP, a fat binary is loaded when one of its kernels is first launched.
namespace {

struct FatBinary {
  const void* bundle;
  std::map<int, hipModule_t> loaded;  // by device
};
auto& stubs = *new std::map<const void*, std::pair<FatBinary*, string>>;
thread_local std::tuple<dim3, dim3, size_t, hipStream_t> configuration;

}  // namespace

extern "C" {

FatBinary* __hipRegisterFatBinary(const void* const* wrapper) { return new FatBinary{wrapper[1]}; }
void __hipRegisterFunction(FatBinary* binary, const void* stub, char* name) { stubs[stub] = {binary, name}; }
void __hipRegisterVar() {}
void __hipUnregisterFatBinary() {}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds, hipStream_t stream) {
  return configuration = {grid, block, lds, stream}, hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* lds, hipStream_t* stream) {
  return std::tie(*grid, *block, *lds, *stream) = configuration, hipSuccess;
}

hipError_t hipFuncSetAttribute(const void*, hipFuncAttribute, int) WITH_GPU(0)

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int index) {
  hipDeviceProp_t device;
  if (const hipError_t status = hipGetDeviceProperties(&device, index)) return status;
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount: return *value = device.multiProcessorCount, hipSuccess;
    case hipDeviceAttributeWarpSize: return *value = device.warpSize, hipSuccess;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return *value = device.sharedMemPerBlock, hipSuccess;
    default: return *value = 0, hipSuccess;
  }
}

hipError_t hipGetFuncBySymbol(hipFunction_t* function, const void* stub) {
  auto& [binary, name] = stubs.at(stub);
  hipModule_t& module = binary->loaded[current];
  const hipError_t status = module ? hipSuccess : load("hipModuleLoadData", &module, binary->bundle);
  return status ? status : hipModuleGetFunction(function, module, name.c_str());
}

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** parameters, size_t lds, hipStream_t stream) {
  if (!stubs.count(stub)) WITH_GPU(0)  // one of ATen's, which are NVIDIA's machine code
  hipFunction_t function;
  const hipError_t status = hipGetFuncBySymbol(&function, stub);
  return status ? status : launch(__func__, function, grid, block, lds, stream, parameters, nullptr);
}

}  // extern "C"
