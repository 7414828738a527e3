// libc's functions that take a path, in the command's view.

#include <dirent.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <sys/random.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/xattr.h>

#include "layers.h"

#define FOLLOWS(flags) (!((flags) & AT_SYMLINK_NOFOLLOW))
// Declares `real`, for a path that must exist, or returns `failure`.
#define FIND(directory, path, follow, failure)                  \
  Place place;                                                  \
  const char* real = existing(directory, path, follow, &place); \
  if (!real) return failure

char* __realpath_chk(const char* path, char* resolved, size_t size);

// Reading

static bool is_empty(const char* volatile path) { return !path || !*path; }

EXPORT int fstatat(int at, const char* path, struct stat* status, int flags) {
  if (is_empty(path)) return syscall(SYS_newfstatat, at, path, status, flags);
  FIND(at, path, FOLLOWS(flags), -1);
  return syscall(SYS_newfstatat, AT_FDCWD, real, status, flags);
}

EXPORT int statx(int at, const char* path, int flags, unsigned mask, struct statx* status) {
  if (is_empty(path)) return syscall(SYS_statx, at, path, flags, mask, status);
  FIND(at, path, FOLLOWS(flags), -1);
  return syscall(SYS_statx, AT_FDCWD, real, flags, mask, status);
}

EXPORT int stat(const char* path, struct stat* status) { return fstatat(AT_FDCWD, path, status, 0); }
EXPORT int lstat(const char* path, struct stat* status) { return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW); }
// What wheels call that were built against a libc before 2.33.
#define VERSION __attribute__((unused)) int version
EXPORT int __xstat(VERSION, const char* path, struct stat* status) { return stat(path, status); }
EXPORT int __lxstat(VERSION, const char* path, struct stat* status) { return lstat(path, status); }
EXPORT int __fxstatat(VERSION, int at, const char* path, struct stat* status, int flags) {
  return fstatat(at, path, status, flags);
}
ALIAS(stat64, stat) ALIAS(lstat64, lstat) ALIAS(fstatat64, fstatat)
ALIAS(__xstat64, __xstat) ALIAS(__lxstat64, __lxstat) ALIAS(__fxstatat64, __fxstatat)

EXPORT int faccessat(int at, const char* path, int wanted, int flags) {
  FIND(at, path, FOLLOWS(flags), -1);
  return LIBC(faccessat)(AT_FDCWD, real, place.is_users ? wanted & ~W_OK : wanted, flags);
}
EXPORT int access(const char* path, int wanted) { return faccessat(AT_FDCWD, path, wanted, 0); }
ALIAS(eaccess, access) ALIAS(euidaccess, access)

EXPORT ssize_t readlinkat(int at, const char* path, char* text, size_t size) {
  FIND(at, path, false, -1);
  return syscall(SYS_readlinkat, AT_FDCWD, real, text, size);
}
EXPORT ssize_t readlink(const char* path, char* text, size_t size) { return readlinkat(AT_FDCWD, path, text, size); }

EXPORT char* realpath(const char* path, char* resolved) {
  FIND(AT_FDCWD, path, true, NULL);
  if (place.is_kernels) return LIBC(__realpath_chk)(real, resolved, PATH_MAX);
  return resolved ? strcpy(resolved, place.path) : strdup(place.path);
}
ALIAS(__realpath_chk, realpath)

EXPORT int statvfs(const char* path, struct statvfs* status) {
  FIND(AT_FDCWD, path, true, -1);
  return LIBC(statvfs)(real, status);
}
ALIAS(statvfs64, statvfs)

static long ask(long call, const char* path, bool follow, void* second, size_t third, size_t fourth) {
  FIND(AT_FDCWD, path, follow, -1);
  return syscall(call, real, second, third, fourth);
}
EXPORT ssize_t listxattr(const char* path, char* names, size_t size) {
  return ask(SYS_listxattr, path, true, names, size, 0);
}
EXPORT ssize_t llistxattr(const char* path, char* names, size_t size) {
  return ask(SYS_llistxattr, path, false, names, size, 0);
}
EXPORT ssize_t getxattr(const char* path, const char* name, void* value, size_t size) {
  return ask(SYS_getxattr, path, true, (char*)name, (size_t)value, size);
}
EXPORT ssize_t lgetxattr(const char* path, const char* name, void* value, size_t size) {
  return ask(SYS_lgetxattr, path, false, (char*)name, (size_t)value, size);
}
EXPORT int statfs(const char* path, struct statfs* status) { return ask(SYS_statfs, path, true, status, 0, 0); }
ALIAS(statfs64, statfs)

EXPORT int chdir(const char* path) {
  FIND(AT_FDCWD, path, true, -1);
  return syscall(SYS_chdir, place.covers ? place.path : real);
}

EXPORT char* getcwd(char* out, size_t size) {
  char path[PATH_MAX];
  if (name_of(AT_FDCWD, path)) return NULL;
  if (size && strlen(path) >= size) return errno = ERANGE, NULL;
  return (out = out ?: malloc(size ?: strlen(path) + 1)) ? strcpy(out, path) : NULL;
}

// Opening

static bool is_setting(const char* path) {
  struct statfs status;
  return !syscall(SYS_statfs, path, &status) && status.f_type == PROC_SUPER_MAGIC;
}

// The real path to open with these flags, once what they may change is in the layer.
static const char* opened(int at, const char* path, int flags, Place* place) {
  bool is_new = (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL), is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
  if (locate(at, path, !(flags & O_NOFOLLOW) && !is_new, place)) return NULL;
  if (!place->mode) {
    // A rank may count on a directory that the first one has made.
    bool may_create = flags & O_CREAT && (!place->is_orphan || getenv("_TORCHEXT_LATER_RANK"));
    return !may_create ? (errno = ENOENT, NULL) : prepare(place) ? NULL : place->real;
  }
  if (is_unnamed) return place->layer ?: place->real;
  if (place->is_kernels && flags & O_WRONLY && is_setting(place->real)) return "/dev/null";
  // Even a read would take what another process is waiting for.
  if (place->is_users && S_ISFIFO(place->mode) && !(flags & O_PATH)) return errno = EACCES, NULL;
  if (!place->is_users || !S_ISREG(place->mode)) return place->real;
  if (is_new) return errno = EEXIST, NULL;
  if (!(flags & (O_ACCMODE | O_TRUNC))) return place->real;
  return copy_up(place, flags & O_TRUNC) ? NULL : place->real;
}

static int open_with(int at, const char* path, int flags, mode_t mode) {
  Place place;
  const char* real = opened(at, path, flags, &place);
  return real ? syscall(SYS_openat, AT_FDCWD, real, flags, mode) : -1;
}

#define MODE ({ va_list more; va_start(more, flags); mode_t mode = va_arg(more, mode_t); va_end(more); mode; })
EXPORT int openat(int at, const char* path, int flags, ...) { return open_with(at, path, flags, MODE); }
EXPORT int open(const char* path, int flags, ...) { return open_with(AT_FDCWD, path, flags, MODE); }
EXPORT int creat(const char* path, mode_t mode) { return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALIAS(open64, open) ALIAS(__open_2, open) ALIAS(__open64_2, open) ALIAS(creat64, creat)
ALIAS(openat64, openat) ALIAS(__openat_2, openat) ALIAS(__openat64_2, openat)

static int flags_of(const char* mode) {
  int flags = *mode == 'w' ? O_WRONLY | O_CREAT | O_TRUNC : *mode == 'a' ? O_WRONLY | O_CREAT : O_RDONLY;
  return flags | (strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}

EXPORT FILE* fopen(const char* path, const char* mode) {
  Place place;
  const char* real = opened(AT_FDCWD, path, flags_of(mode), &place);
  return real ? LIBC(fopen)(real, mode) : NULL;
}

EXPORT FILE* freopen(const char* path, const char* mode, FILE* stream) {
  Place place;
  return path && !(path = opened(AT_FDCWD, path, flags_of(mode), &place)) ? NULL : LIBC(freopen)(path, mode, stream);
}
ALIAS(fopen64, fopen) ALIAS(freopen64, freopen)

EXPORT int truncate(const char* path, off_t size) {
  int file = open(path, O_WRONLY | (size ? 0 : O_TRUNC));
  return file < 0 ? -1 : ftruncate(file, size) | close(file);
}
ALIAS(truncate64, truncate)

// A virtual GPU's checkpoint is all zeros, and as large as the model. It becomes holes.
static bool skip_zeros(int file, const char* data, size_t size) {
  struct stat status;
  if (size < 1 << 20 || *data || memcmp(data, data + 1, size - 1) || fcntl(file, F_GETFL) & O_APPEND) return false;
  off_t at = fstat(file, &status) || !S_ISREG(status.st_mode) ? -1 : lseek(file, 0, SEEK_CUR);
  return at >= 0 && at >= status.st_size && !ftruncate(file, at + size) && lseek(file, size, SEEK_CUR) > 0;
}

EXPORT ssize_t write(int file, const void* data, size_t size) {
  return skip_zeros(file, data, size) ? (ssize_t)size : LIBC(write)(file, data, size);
}

// A C++ stream passes its buffer and then a large block, and goes on after a short write.
EXPORT ssize_t writev(int file, const struct iovec* parts, int count) {
  if (count != 2 || parts[1].iov_len < 1 << 20 || lseek(file, 0, SEEK_CUR) < 0) return LIBC(writev)(file, parts, count);
  return write(file, parts[!parts->iov_len].iov_base, parts[!parts->iov_len].iov_len);
}

// Making

const char* vacant(int at, const char* path, Place* place) {
  if (locate(at, path, false, place)) return NULL;
  if (place->is_orphan || (place->mode && !place->is_kernels)) return errno = place->mode ? EEXIST : ENOENT, NULL;
  return prepare(place) ? NULL : place->real;
}

EXPORT int mkdirat(int at, const char* path, mode_t mode) {
  Place place;
  return vacant(at, path, &place) ? syscall(SYS_mkdirat, AT_FDCWD, place.real, mode) : -1;
}
EXPORT int mkdir(const char* path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }

EXPORT int mkfifo(const char* path, mode_t mode) {
  Place place;
  return vacant(AT_FDCWD, path, &place) ? LIBC(mkfifo)(place.real, mode) : -1;
}

EXPORT int symlinkat(const char* target, int at, const char* path) {
  Place place;
  return vacant(at, path, &place) ? syscall(SYS_symlinkat, target, AT_FDCWD, place.real) : -1;
}
EXPORT int symlink(const char* target, const char* path) { return symlinkat(target, AT_FDCWD, path); }

EXPORT int linkat(int from_at, const char* from, int to_at, const char* to, int flags) {
  Place link;
  FIND(from_at, from, flags & AT_SYMLINK_FOLLOW, -1);
  if (!vacant(to_at, to, &link)) return -1;
  if (!place.is_users && !syscall(SYS_linkat, AT_FDCWD, real, AT_FDCWD, link.real, flags)) return 0;
  return copy_file(real, link.real, false);
}
EXPORT int link(const char* from, const char* to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

static char* randomize(char* pattern, int suffix) {
  unsigned char bytes[6];
  char* end = pattern + strlen(pattern) - suffix;
  if (end - pattern < 6 || strncmp(end - 6, "XXXXXX", 6) || getrandom(bytes, 6, 0) != 6) return errno = EINVAL, NULL;
  for (int at = 0; at < 6; ++at) end[at - 6] = "Aa"[bytes[at] & 1] + bytes[at] / 2 % 26;
  return pattern;
}

EXPORT int mkostemps(char* pattern, int suffix, int flags) {
  return randomize(pattern, suffix) ? open(pattern, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
}
EXPORT int mkostemp(char* pattern, int flags) { return mkostemps(pattern, 0, flags); }
EXPORT int mkstemps(char* pattern, int suffix) { return mkostemps(pattern, suffix, 0); }
EXPORT int mkstemp(char* pattern) { return mkostemps(pattern, 0, 0); }
EXPORT char* mkdtemp(char* pattern) { return randomize(pattern, 0) && !mkdir(pattern, 0700) ? pattern : NULL; }
ALIAS(mkostemps64, mkostemps) ALIAS(mkostemp64, mkostemp) ALIAS(mkstemps64, mkstemps) ALIAS(mkstemp64, mkstemp)

// Modes and times. Those of the user's files stay as they are, and the call succeeds.

// `chmod -R 777` must not copy a data set, so only what may be a program is copied to be made one.
static bool becomes_program(const Place* place, mode_t mode) {
  char start[4] = "";
  if (!S_ISREG(place->mode) || !(mode & ~place->mode & S_IXUSR)) return false;
  int file = syscall(SYS_openat, AT_FDCWD, place->real, O_RDONLY | O_CLOEXEC);
  bool is_small = read(file, start, sizeof start) >= 0 && lseek(file, 0, SEEK_END) <= 1 << 14;
  close(file);
  return is_small || !memcmp(start, "#!", 2) || !memcmp(start, "\177ELF", 4);
}

// Without the table, as under `env -i`, no path is known to lie in a layer.
static long vouch(const Place* place) { return place->layer || getenv("_TORCHEXT_LAYERS") ? CHECKED : 0; }

EXPORT int fchmodat(int at, const char* path, mode_t mode, int flags) {
  FIND(at, path, FOLLOWS(flags), -1);
  if (place.is_kernels || S_ISLNK(place.mode) || (place.is_users && !becomes_program(&place, mode))) return 0;
  if (place.is_users && copy_up(&place, false)) return -1;
  return syscall(SYS_fchmodat, AT_FDCWD, real, mode, 0, 0, vouch(&place));
}
EXPORT int chmod(const char* path, mode_t mode) { return fchmodat(AT_FDCWD, path, mode, 0); }

EXPORT int fchmod(int file, mode_t mode) {
  char path[PATH_MAX];
  return name_of(file, path) || *path != '/' || !chmod(path, mode) || errno == ENOENT ? 0 : -1;
}

EXPORT int utimensat(int at, const char* path, const struct timespec times[2], int flags) {
  FIND(at, path, FOLLOWS(flags), -1);
  if (place.is_users || place.is_kernels) return 0;
  return syscall(SYS_utimensat, AT_FDCWD, real, times, flags, 0, vouch(&place));
}

// Removing and moving

static struct dirent* next_entry(DIR* stream) {
  struct dirent* entry;
  while ((entry = readdir(stream)) && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))) continue;
  return entry;
}

static int remove_at(const Place* place, bool is_directory) {
  if (!place->layer) return syscall(SYS_unlinkat, AT_FDCWD, place->real, is_directory ? AT_REMOVEDIR : 0);
  if (is_directory != S_ISDIR(place->mode)) return fail(is_directory ? ENOTDIR : EISDIR);
  if (is_directory) {
    DIR* stream = opendir(place->path);
    bool is_full = !stream || next_entry(stream);
    if (stream) closedir(stream);
    if (is_full) return fail(ENOTEMPTY);
  }
  if (hide(place)) return -1;
  return place->is_users ? 0 : syscall(SYS_unlinkat, AT_FDCWD, place->real, is_directory ? AT_REMOVEDIR : 0);
}

EXPORT int unlinkat(int at, const char* path, int flags) {
  FIND(at, path, false, -1);
  return remove_at(&place, flags & AT_REMOVEDIR);
}
EXPORT int unlink(const char* path) { return unlinkat(AT_FDCWD, path, 0); }
EXPORT int rmdir(const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
EXPORT int remove(const char* path) { return unlink(path) && (errno != EISDIR || rmdir(path)) ? -1 : 0; }

static int move_by_copy(const Place* from, const Place* to) {
  char source[PATH_MAX] = "", target[PATH_MAX];
  int failed;
  if (S_ISDIR(from->mode)) {
    DIR* stream = mkdir(to->path, from->mode | 0700) ? NULL : opendir(from->path);
    failed = !stream;
    for (struct dirent* entry; !failed && (entry = next_entry(stream));) {
      failed = in_layer(source, from->path, "/", entry->d_name) || in_layer(target, to->path, "/", entry->d_name) ||
               rename(source, target);
    }
    if (stream) closedir(stream);
    return failed ? -1 : rmdir(from->path);
  }
  failed = S_ISLNK(from->mode) ? readlink(from->path, source, PATH_MAX - 1) < 0 || symlink(source, to->path)
                               : copy_file(from->real, to->real, false);
  return failed ? -1 : remove_at(from, false);
}

EXPORT int renameat2(int from_at, const char* from, int to_at, const char* to, unsigned flags) {
  Place target;
  FIND(from_at, from, false, -1);
  if (locate(to_at, to, false, &target)) return -1;
  size_t length = strlen(place.path);
  bool is_within = !strncmp(place.path, target.path, length), is_directory = S_ISDIR(place.mode);
  if (flags & ~RENAME_NOREPLACE || (is_within && target.path[length] == '/')) return fail(EINVAL);
  if (target.is_orphan || (flags && target.mode)) return fail(target.mode ? EEXIST : ENOENT);
  if (is_within && !target.path[length]) return 0;
  // One file takes another's place at once, as readers count on.
  bool is_replaced = !place.is_users && !is_directory && !S_ISDIR(target.mode);
  if (target.mode && !is_replaced && remove_at(&target, is_directory)) return -1;
  if (prepare(&target)) return -1;
  if (!place.is_users && !(is_directory && place.covers)) {
    if (!syscall(SYS_renameat2, AT_FDCWD, real, AT_FDCWD, target.real, 0)) return hide(&place);
    if (errno != EXDEV) return -1;  // which the first Landlock says of any other directory
    if (is_replaced) unlink(target.path);
  }
  return move_by_copy(&place, &target);
}
EXPORT int renameat(int from_at, const char* from, int to_at, const char* to) {
  return renameat2(from_at, from, to_at, to, 0);
}
EXPORT int rename(const char* from, const char* to) { return renameat(AT_FDCWD, from, AT_FDCWD, to); }
