// Loads a PJRT plugin, initialises it and reports its API version.
//
// A plugin may crash and cannot be unloaded, so call this in a process that can be thrown away. It is a
// library, not a program, because some Neuron plugins need the symbols of a running Python.

#include <dlfcn.h>

#include <cstddef>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace {

// The start of XLA's pjrt_c_api.h. Within major version 0 its structures only grow at the end.
struct Error;

struct ErrorDestroyArgs {
  size_t struct_size = sizeof(ErrorDestroyArgs);
  void* extension_start = nullptr;
  Error* error = nullptr;
};

struct ErrorMessageArgs {
  size_t struct_size = sizeof(ErrorMessageArgs);
  void* extension_start = nullptr;
  const Error* error = nullptr;
  const char* message = nullptr;
  size_t message_size = 0;
};

struct InitializeArgs {
  size_t struct_size = sizeof(InitializeArgs);
  void* extension_start = nullptr;
};

struct Version {
  size_t struct_size;
  void* extension_start;
  int major;
  int minor;
};

struct Api {
  size_t struct_size;
  void* extension_start;
  Version version;
  void (*error_destroy)(ErrorDestroyArgs*);
  void (*error_message)(ErrorMessageArgs*);
  void* error_get_code;
  Error* (*plugin_initialize)(InitializeArgs*);
};

static_assert(offsetof(Api, version) + offsetof(Version, major) == 32);
static_assert(offsetof(Api, error_destroy) == 40);
static_assert(offsetof(Api, plugin_initialize) == 64);

const Api& load(const char* path) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  if (!library) throw std::runtime_error(std::string("it cannot be loaded: ") + dlerror());
  auto get_api = reinterpret_cast<const Api* (*)()>(dlsym(library, "GetPjrtApi"));
  if (!get_api) throw std::runtime_error("it does not export GetPjrtApi");
  const Api* api = get_api();
  if (!api) throw std::runtime_error("its GetPjrtApi returned null");
  return *api;
}

void require_size(const Api& api, size_t bytes, const char* field) {
  if (api.struct_size < bytes) {
    throw std::runtime_error("its API table has " + std::to_string(api.struct_size) +
                             " bytes and ends before " + field);
  }
}

Version version_of(const Api& api) {
  require_size(api, offsetof(Api, error_destroy), "the version");
  if (api.version.major != 0) {
    throw std::runtime_error("its API version is " + std::to_string(api.version.major) + "." +
                             std::to_string(api.version.minor) + ", and only 0.x is known");
  }
  return api.version;
}

std::string take_message(const Api& api, Error* error) {
  if (!api.error_message || !api.error_destroy) return "no message";
  ErrorMessageArgs read;
  read.error = error;
  api.error_message(&read);
  std::string message = read.message ? std::string(read.message, read.message_size) : "no message";
  ErrorDestroyArgs destroy;
  destroy.error = error;
  api.error_destroy(&destroy);
  return message;
}

void initialise(const Api& api) {
  require_size(api, sizeof(Api), "PJRT_Plugin_Initialize");
  if (!api.plugin_initialize) throw std::runtime_error("its PJRT_Plugin_Initialize is null");
  InitializeArgs args;
  if (Error* error = api.plugin_initialize(&args)) {
    throw std::runtime_error("it failed to initialise: " + take_message(api, error));
  }
}

}  // namespace

// Returns 0 and writes "MAJOR.MINOR" to `text`, or returns 1 and writes why the plugin is refused.
extern "C" __attribute__((visibility("default"))) int torchext_pjrt_probe(const char* path, char* text,
                                                                          size_t size) {
  try {
    const Api& api = load(path);
    const Version version = version_of(api);
    initialise(api);
    std::snprintf(text, size, "%d.%d", version.major, version.minor);
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(text, size, "%s", error.what());
    return 1;
  }
}
