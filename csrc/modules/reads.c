// Appends to the file $_TORCHEXT_READS what this process reads, writes, lists, and looks for in vain.
// A record is one of the letters r, w, l and a, an absolute path, and a NUL.
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static void note(char what, bool succeeded, int directory, const char* path) {
  int error = errno;
  const char* log = getenv("_TORCHEXT_READS");
  if (!succeeded) what = error == ENOENT && what != 'w' ? 'a' : 0;
  if (log && what && path && strlen(path) < PATH_MAX) {
    char record[2 * PATH_MAX + 3] = "", link[32];
    record[0] = what;
    if (*path != '/') {
      snprintf(link, sizeof link, "/proc/self/fd/%d", directory);
      if (directory == AT_FDCWD ? !getcwd(record + 1, PATH_MAX) : readlink(link, record + 1, PATH_MAX) < 0) abort();
      strcat(record, "/");
    }
    ssize_t size = strlen(strcat(record, path)) + 1;
    int file = NEXT(open)(log, O_WRONLY | O_APPEND | O_CLOEXEC);
    // A lost record would be a header that no node checks. A process that outlives the build finds no log.
    if (file < 0 ? errno != ENOENT : write(file, record, size) != size) abort();
    if (file >= 0) close(file);
  }
  errno = error;
}

static int opened(int file, int directory, const char* path, int flags) {
  note((flags & O_ACCMODE) == O_RDONLY ? 'r' : 'w', file >= 0, directory, path);
  return file;
}

#define MODE(mode)                                                                                  \
  va_list rest;                                                                                     \
  va_start(rest, flags);                                                                            \
  mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;     \
  va_end(rest)

#define CALLS(bits)                                                                                 \
  int open##bits(const char* path, int flags, ...) {                                                \
    MODE(mode);                                                                                     \
    return opened(NEXT(open##bits)(path, flags, mode), AT_FDCWD, path, flags);                      \
  }                                                                                                 \
  int openat##bits(int directory, const char* path, int flags, ...) {                               \
    MODE(mode);                                                                                     \
    return opened(NEXT(openat##bits)(directory, path, flags, mode), directory, path, flags);        \
  }                                                                                                 \
  int __open##bits##_2(const char* path, int flags) { return open##bits(path, flags); }             \
  int __openat##bits##_2(int directory, const char* path, int flags) {                              \
    return openat##bits(directory, path, flags);                                                    \
  }                                                                                                 \
  FILE* fopen##bits(const char* path, const char* mode) {                                           \
    FILE* file = NEXT(fopen##bits)(path, mode);                                                     \
    note(*mode == 'r' ? 'r' : 'w', file, AT_FDCWD, path);                                           \
    return file;                                                                                    \
  }                                                                                                 \
  /* clang asks for a header's directory before it tries the header. */                             \
  int stat##bits(const char* path, struct stat##bits* status) {                                     \
    int failed = NEXT(stat##bits)(path, status);                                                    \
    note(0, !failed, AT_FDCWD, path);                                                               \
    return failed;                                                                                  \
  }                                                                                                 \
  int __xstat##bits(int version, const char* path, struct stat##bits* status) {                     \
    int failed = NEXT(__xstat##bits)(version, path, status);                                        \
    note(0, !failed, AT_FDCWD, path);                                                               \
    return failed;                                                                                  \
  }

CALLS()
CALLS(64)

DIR* opendir(const char* path) {
  DIR* listing = NEXT(opendir)(path);
  note('l', listing, AT_FDCWD, path);
  return listing;
}

// clang gives its output its name at the end.
int rename(const char* from, const char* to) {
  int failed = NEXT(rename)(from, to);
  note('w', !failed, AT_FDCWD, to);
  return failed;
}
