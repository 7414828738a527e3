// Copies of the user's files, at the least cost that the file system allows.

#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#include "layers.h"

#define CLONE_FILE _IOW(0x94, 9, int)  // FICLONE, whose header clashes with some libcs'

// XFS, Btrfs and their like share the blocks. Elsewhere, holes stay holes.
static int fill(int copy, int source, off_t size) {
  if (!ioctl(copy, CLONE_FILE, source)) return 0;
  for (off_t at = 0; (at = lseek(source, at, SEEK_DATA)) >= 0;) {
    off_t end = lseek(source, at, SEEK_HOLE);
    if (end < 0 || lseek(copy, at, SEEK_SET) < 0) return -1;
    while (at < end) {
      ssize_t sent = sendfile(copy, source, &at, end - at);
      if (!sent || (sent < 0 && errno != EINTR)) return sent;  // a file of /sys is shorter than it says
    }
  }
  return errno == ENXIO ? ftruncate(copy, size) : -1;
}

// The unfinished copy lies beside `to`, since the first Landlock allows no link from another directory.
static int copy_within(int directory, const char* from, const char* to, bool is_emptied) {
  char name[64];
  struct stat status;
  snprintf(name, sizeof name, UNFINISHED "%ld", syscall(SYS_gettid));
  int source = syscall(SYS_openat, AT_FDCWD, from, (is_emptied ? O_PATH : O_RDONLY) | O_CLOEXEC), copy = -1;
  int failed =
      source < 0 || fstat(source, &status) ||
      (copy = syscall(SYS_openat, directory, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, status.st_mode | 0600)) < 0 ||
      (!is_emptied && fill(copy, source, status.st_size)) ||
      syscall(SYS_utimensat, copy, NULL, (struct timespec[]){status.st_atim, status.st_mtim}, 0, 0, CHECKED) ||
      syscall(SYS_linkat, directory, name, AT_FDCWD, to, 0);
  int error = errno;
  close(source), close(copy), syscall(SYS_unlinkat, directory, name, 0);
  if (failed && (error == ENOSPC || error == EDQUOT)) {
    dprintf(2, "torchext: a copy of %s, which the command changes, does not fit: %s\n", from, strerror(error));
  }
  return failed ? fail(error) : 0;
}

int copy_file(const char* from, const char* to, bool is_emptied) {
  char parent[PATH_MAX];
  strrchr(strcpy(parent, to), '/')[1] = 0;
  int directory = syscall(SYS_openat, AT_FDCWD, parent, O_RDONLY | O_CLOEXEC);
  if (directory < 0) return -1;
  flock(directory, LOCK_EX);  // only so that a loader's workers do not each make the same copy
  int failed = mode_of(to) ? fail(EEXIST) : copy_within(directory, from, to, is_emptied), error = errno;
  flock(directory, LOCK_UN), close(directory);
  return failed ? fail(error) : 0;
}

int copy_up(Place* place, bool is_emptied) {
  return prepare(place) || (copy_file(place->path, place->real, is_emptied) && errno != EEXIST) ? -1 : 0;
}
