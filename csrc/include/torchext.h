/* Loads and launches torchext's fat kernels (.hipfb), with no Python.
 *
 * The library links neither HIP nor torch. It uses the HIP runtime that the process has loaded, or the one
 * that TORCHEXT_HIP_LIBRARY names. A kernel may be used from many threads and on many GPUs at once; each call
 * acts on the calling thread's current GPU (hipSetDevice). */
#ifndef TORCHEXT_H
#define TORCHEXT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TORCHEXT_API __attribute__((visibility("default")))

typedef enum torchext_status {
  TORCHEXT_OK = 0,
  TORCHEXT_BAD_ARGUMENT = 1, /* the call itself is wrong, or names a file that cannot be read */
  TORCHEXT_BAD_BUNDLE = 2,   /* damaged, compressed, past a limit, or written by another tool */
  TORCHEXT_NO_HIP = 3,       /* no usable HIP runtime */
  TORCHEXT_NO_DEVICE = 4,    /* HIP finds no GPU */
  TORCHEXT_NO_SLICE = 5,     /* nothing in the bundle can run on this GPU */
  TORCHEXT_HIP_ERROR = 6,    /* HIP refused a call */
  TORCHEXT_NO_MEMORY = 7
} torchext_status;

typedef struct torchext_kernel torchext_kernel;

/* The slice that a GPU runs. */
typedef struct torchext_slice {
  const char* target;     /* valid until the kernel is closed */
  uint32_t threads;       /* in one program */
  uint32_t lds;           /* dynamic bytes */
  uint32_t scratch;       /* bytes of global scratch for each program of the grid; usually 0 */
  uint32_t scratch_align;
} torchext_slice;

/* Explains the calling thread's last failure. Valid until its next one. */
TORCHEXT_API const char* torchext_last_error(void);

/* Read and check a bundle. Neither needs HIP, and neither keeps the file or the caller's memory. */
TORCHEXT_API torchext_status torchext_kernel_open(const char* path, torchext_kernel** kernel);
TORCHEXT_API torchext_status torchext_kernel_from_memory(const void* data, size_t size, torchext_kernel** kernel);

/* Unloads the kernel from every GPU. Its launches must have finished, and no graph may hold one. Accepts NULL. */
TORCHEXT_API void torchext_kernel_close(torchext_kernel* kernel);

TORCHEXT_API const char* torchext_kernel_name(const torchext_kernel* kernel);

/* A slice's target ("gfx942"), and an argument's Triton type ("*fp32", "i32"). NULL past the last one. */
TORCHEXT_API const char* torchext_kernel_target(const torchext_kernel* kernel, size_t index);
TORCHEXT_API const char* torchext_kernel_argument_type(const torchext_kernel* kernel, size_t index);

/* Selects and loads the current GPU's slice, which the first launch does otherwise. `slice` may be NULL. */
TORCHEXT_API torchext_status torchext_kernel_load(torchext_kernel* kernel, torchext_slice* slice);

/* Queues `grid` programs on `stream`, a hipStream_t. A grid with a zero in it launches nothing.
 *
 * `arguments` holds the address of each of the signature's `count` values, as for hipModuleLaunchKernel.
 * Triton's hidden arguments are added here. `scratch` is NULL, or device memory for a slice that asks for it. */
TORCHEXT_API torchext_status torchext_kernel_launch(torchext_kernel* kernel, const uint32_t grid[3], void* stream,
                                                    void* const* arguments, size_t count, void* scratch);

#ifdef __cplusplus
}
#endif

#endif
