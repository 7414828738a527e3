// Shared memory and named semaphores are files in /dev/shm. libc opens those past the layer, so these do it instead.

#include <semaphore.h>
#include <stdarg.h>
#include <sys/mman.h>

#include "layers.h"

static const char* path_of(const char* kind, const char* name, char* path) {
  name += strspn(name, "/");
  if (!*name || strchr(name, '/')) return errno = EINVAL, NULL;
  return in_layer(path, "/dev/shm/", kind, name) ? NULL : path;
}

// Declares `path`, or returns `failure`.
#define NAME(kind, failure) \
  char path[PATH_MAX];      \
  if (!path_of(kind, name, path)) return failure

EXPORT int shm_open(const char* name, int flags, mode_t mode) {
  NAME("", -1);
  return open(path, flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

EXPORT int shm_unlink(const char* name) {
  NAME("", -1);
  return unlink(path);
}

// It has its value before it has its name.
static int make_semaphore(const char* path, unsigned value) {
  char unnamed[] = "/dev/shm/sem.XXXXXX";
  sem_t semaphore = {0};
  int file = sem_init(&semaphore, true, value) ? -1 : mkostemp(unnamed, O_CLOEXEC);
  if (file < 0) return -1;
  int failed = write(file, &semaphore, sizeof semaphore) < 0 || link(unnamed, path), error = errno;
  close(file), unlink(unnamed);
  return failed ? fail(error) : 0;
}

EXPORT sem_t* sem_open(const char* name, int flags, ...) {
  NAME("sem.", SEM_FAILED);
  if (flags & O_CREAT) {
    va_list more;
    va_start(more, flags);
    unsigned value = (va_arg(more, mode_t), va_arg(more, unsigned));
    va_end(more);
    if (make_semaphore(path, value) && (errno != EEXIST || flags & O_EXCL)) return SEM_FAILED;
  }
  int file = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (file < 0) return SEM_FAILED;
  sem_t* semaphore = mmap(NULL, sizeof *semaphore, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return semaphore == MAP_FAILED ? SEM_FAILED : semaphore;
}

EXPORT int sem_close(sem_t* semaphore) { return munmap(semaphore, sizeof *semaphore); }

EXPORT int sem_unlink(const char* name) {
  NAME("sem.", -1);
  return unlink(path);
}
