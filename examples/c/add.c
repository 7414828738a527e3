/* Adds two vectors on every GPU of a node with one fat kernel, which build_kernel.py makes: add add.hipfb */
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <torchext.h>

enum { COUNT = 1000, BLOCK = 256 };

static void check(torchext_status status) {
  if (status == TORCHEXT_OK) return;
  fprintf(stderr, "error: %s\n", torchext_last_error());
  exit(1);
}

static void check_hip(hipError_t status) {
  if (status == hipSuccess) return;
  fprintf(stderr, "error: %s\n", hipGetErrorString(status));
  exit(1);
}

/* Returns the number of wrong sums. */
static int add_on_current_gpu(torchext_kernel* kernel) {
  float values[COUNT], sums[COUNT];
  for (int i = 0; i < COUNT; ++i) values[i] = i + 1;

  void *x, *out;
  check_hip(hipMalloc(&x, sizeof values));
  check_hip(hipMalloc(&out, sizeof sums));
  check_hip(hipMemcpy(x, values, sizeof values, hipMemcpyHostToDevice));

  int32_t count = COUNT;
  void* arguments[] = {&out, &x, &x, &count};
  const uint32_t grid[3] = {(COUNT + BLOCK - 1) / BLOCK, 1, 1};
  check(torchext_kernel_launch(kernel, grid, NULL, arguments, 4, NULL));

  check_hip(hipMemcpy(sums, out, sizeof sums, hipMemcpyDeviceToHost));
  check_hip(hipFree(x));
  check_hip(hipFree(out));
  int wrong = 0;
  for (int i = 0; i < COUNT; ++i) wrong += sums[i] != 2 * values[i];
  return wrong;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s add.hipfb\n", argv[0]);
    return 2;
  }
  torchext_kernel* kernel;
  check(torchext_kernel_open(argv[1], &kernel));

  int gpus, failed = 0;
  check_hip(hipGetDeviceCount(&gpus));
  for (int gpu = 0; gpu < gpus; ++gpu) {
    torchext_slice slice;
    check_hip(hipSetDevice(gpu));
    check(torchext_kernel_load(kernel, &slice));
    int wrong = add_on_current_gpu(kernel);
    printf("GPU %d ran the %s slice: %d of %d sums are right\n", gpu, slice.target, COUNT - wrong, COUNT);
    failed |= wrong != 0;
  }
  torchext_kernel_close(kernel);
  return failed;
}
