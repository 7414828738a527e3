#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "kernel.h"
#include "torchext.h"

using torchext::Error;

struct torchext_kernel {
  explicit torchext_kernel(std::string data) : kernel(std::move(data)) {
    for (const torchext::Slice& slice : kernel.bundle().slices) targets.emplace_back(slice.target);
    for (const torchext::Argument& argument : kernel.bundle().signature) types.emplace_back(argument.type);
  }

  torchext::Kernel kernel;
  std::vector<std::string> targets;
  std::vector<std::string> types;
};

namespace {

thread_local std::string last_error;

template <typename Body>
torchext_status guarded(Body body) noexcept {
  try {
    try {
      body();
      return TORCHEXT_OK;
    } catch (const Error& error) {
      last_error = error.text();
      return error.status;
    }
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need no allocation
    return TORCHEXT_NO_MEMORY;
  }
}

void require(const void* pointer, const char* name) {
  if (!pointer) throw Error{TORCHEXT_BAD_ARGUMENT, std::string(name) + " is NULL"};
}

struct CloseFile {
  void operator()(FILE* file) const { std::fclose(file); }
};

std::string read_file(const char* path) {
  auto unreadable = [&] {
    return Error{TORCHEXT_BAD_ARGUMENT, std::string("cannot read ") + path, {std::generic_category().message(errno)}};
  };
  std::unique_ptr<FILE, CloseFile> file(std::fopen(path, "rbe"));
  struct stat status;
  if (!file || fstat(fileno(file.get()), &status)) throw unreadable();
  torchext::check_bundle_size(status.st_size);
  std::string data;
  char chunk[16384];
  while (size_t size = std::fread(chunk, 1, sizeof chunk, file.get())) {
    torchext::check_bundle_size(data.size() + size);  // a pipe states no size
    data.append(chunk, size);
  }
  if (std::ferror(file.get())) throw unreadable();
  return data;
}

const char* item(const std::vector<std::string>& items, size_t index) {
  return index < items.size() ? items[index].c_str() : nullptr;
}

}  // namespace

const char* torchext_last_error(void) { return last_error.c_str(); }

torchext_status torchext_kernel_open(const char* path, torchext_kernel** kernel) {
  return guarded([&] {
    require(kernel, "kernel");
    *kernel = nullptr;
    require(path, "path");
    *kernel = new torchext_kernel(read_file(path));
  });
}

torchext_status torchext_kernel_from_memory(const void* data, size_t size, torchext_kernel** kernel) {
  return guarded([&] {
    require(kernel, "kernel");
    *kernel = nullptr;
    require(data, "data");
    torchext::check_bundle_size(size);
    *kernel = new torchext_kernel(std::string(static_cast<const char*>(data), size));
  });
}

void torchext_kernel_close(torchext_kernel* kernel) { delete kernel; }

const char* torchext_kernel_name(const torchext_kernel* kernel) {
  return kernel ? kernel->kernel.name().c_str() : nullptr;
}

const char* torchext_kernel_target(const torchext_kernel* kernel, size_t index) {
  return kernel ? item(kernel->targets, index) : nullptr;
}

const char* torchext_kernel_argument_type(const torchext_kernel* kernel, size_t index) {
  return kernel ? item(kernel->types, index) : nullptr;
}

torchext_status torchext_kernel_load(torchext_kernel* kernel, torchext_slice* slice) {
  return guarded([&] {
    require(kernel, "kernel");
    const torchext::Module& module = kernel->kernel.load();
    const torchext::Launch& launch = module.slice.launch;
    if (slice) {
      *slice = {module.target.c_str(), launch.warps * launch.wave_size, launch.lds, launch.scratch,
                launch.scratch_align};
    }
  });
}

torchext_status torchext_kernel_launch(torchext_kernel* kernel, const uint32_t grid[3], void* stream,
                                       void* const* arguments, size_t count, void* scratch) {
  return guarded([&] {
    require(kernel, "kernel");
    require(grid, "grid");
    kernel->kernel.check_argument_count(count);
    if (count) require(arguments, "arguments");
    for (size_t i = 0; i < count; ++i) {
      if (!arguments[i]) throw kernel->kernel.bad_argument(i, "is NULL", "pass the address of the value");
    }
    kernel->kernel.launch(kernel->kernel.load(), {grid[0], grid[1], grid[2]}, stream, arguments, scratch);
  });
}
