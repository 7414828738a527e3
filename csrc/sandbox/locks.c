// What keeps the user's files and the machine's settings, whatever a program calls: the kernel refuses every write
// outside a few paths.
//
// Each function holds for this process and all that it starts, and returns 0, or -1 with errno set.

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mntent.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mount.h>
#include <sys/prctl.h>

#include "layers.h"

// These are newer than some builders' headers, and have the same numbers on every processor.
enum { LANDLOCK_CREATE_RULESET = 444, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF };
enum { FCHMODAT2 = 452, SETXATTRAT = 463, REMOVEXATTRAT = 466 };
enum { WRITE_FILE = 1 << 1, REMOVE_AND_MAKE = 0x1ff0, REFER = 1 << 13, TRUNCATE = 1 << 14 };

static int allow(int ruleset, const char* path, uint64_t rights) {
  struct __attribute__((packed)) { uint64_t rights; int32_t file; } rule = {rights, open(path, O_PATH | O_CLOEXEC)};
  if (rule.file < 0) return errno == ENOENT ? 0 : -1;
  if (!S_ISDIR(mode_of(path))) rule.rights &= WRITE_FILE | TRUNCATE;
  return syscall(LANDLOCK_ADD_RULE, ruleset, 1, &rule, 0) ?: close(rule.file);
}

// Landlock does not look at modes, owners, times and attributes. Those calls succeed and do nothing, unless
// calls.c has checked their path. Before Linux 6.2 it does not look at truncate either.
static int keep_metadata(void) {
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ANSWER(value, verdict) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), BPF_STMT(BPF_RET | BPF_K, verdict)
#define SKIP(call) ANSWER(call, SECCOMP_RET_ERRNO)
#define SKIP_UNCHECKED(call) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4), LOAD(args[5]), ANSWER(CHECKED, SECCOMP_RET_ALLOW), \
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO)
  struct sock_filter filter[] = {
      LOAD(nr), SKIP_UNCHECKED(SYS_fchmodat), SKIP_UNCHECKED(SYS_utimensat),
      SKIP(SYS_fchmod), SKIP(FCHMODAT2), SKIP(SYS_fchown), SKIP(SYS_fchownat),
      SKIP(SYS_setxattr), SKIP(SYS_lsetxattr), SKIP(SYS_fsetxattr), SKIP(SETXATTRAT),
      SKIP(SYS_removexattr), SKIP(SYS_lremovexattr), SKIP(SYS_fremovexattr), SKIP(REMOVEXATTRAT),
#ifdef SYS_chmod
      SKIP(SYS_chmod), SKIP(SYS_chown), SKIP(SYS_lchown), SKIP(SYS_utime), SKIP(SYS_utimes), SKIP(SYS_futimesat),
#endif
      ANSWER(SYS_truncate, SECCOMP_RET_ERRNO | EACCES), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ?: prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

// Root keeps its way with files and users. It cannot mount, set the clock, change routes or send raw packets.
static int drop_privileges(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct held[2], kept[2] = {0};
  if (syscall(SYS_capget, &header, held)) return -1;
  kept->permitted = held->permitted & (1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_DAC_READ_SEARCH |
                                       1 << CAP_FOWNER | 1 << CAP_KILL | 1 << CAP_SETGID | 1 << CAP_SETUID |
                                       1 << CAP_NET_BIND_SERVICE | 1 << CAP_IPC_LOCK | 1 << CAP_SYS_RESOURCE);
  kept->effective = kept->permitted;
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ?: syscall(SYS_capset, &header, kept);
}

// Needs Linux 5.13, and no privilege.
EXPORT int torchext_lock_by_landlock(const char** writable) {
  long version = syscall(LANDLOCK_CREATE_RULESET, NULL, 0, 1);
  uint64_t rights = WRITE_FILE | REMOVE_AND_MAKE | (version > 1 ? REFER : 0) | (version > 2 ? TRUNCATE : 0);
  int ruleset = version < 0 ? -1 : syscall(LANDLOCK_CREATE_RULESET, &rights, sizeof rights, 0);
  const char* devices[] = {"/dev/null",    "/dev/zero", "/dev/full", "/dev/random",
                           "/dev/urandom", "/dev/tty",  "/dev/ptmx", "/dev/pts"};
  for (size_t at = 0; at < sizeof devices / sizeof *devices; ++at) {
    if (ruleset < 0 || allow(ruleset, devices[at], rights & (WRITE_FILE | TRUNCATE))) return -1;
  }
  while (*writable) {
    if (allow(ruleset, *writable++, rights)) return -1;
  }
  return drop_privileges() ?: keep_metadata() ?: syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0);
}

static int put(const char* path, const char* format, int id) {
  int file = open(path, O_WRONLY | O_CLOEXEC);
  return file < 0 || dprintf(file, format, id, id) < 0 ? -1 : close(file);
}

static int make_read_only(const struct mntent* entry) {
  unsigned long flags = MS_REMOUNT | MS_BIND | MS_RDONLY;  // one that another user made must keep its others
  flags |= (hasmntopt(entry, "nosuid") ? MS_NOSUID : 0) | (hasmntopt(entry, "nodev") ? MS_NODEV : 0);
  flags |= hasmntopt(entry, "noexec") ? MS_NOEXEC : 0;
  if (!mount(NULL, entry->mnt_dir, NULL, flags, NULL)) return 0;
  return errno == EACCES || errno == ENOENT || errno == EINVAL ? 0 : -1;  // no path leads to it
}

// Needs the right to mount, or user namespaces.
EXPORT int torchext_lock_by_mounts(const char** writable) {
  int user = geteuid(), group = getegid();
  if (unshare(CLONE_NEWNS) &&
      (unshare(CLONE_NEWUSER | CLONE_NEWNS) || put("/proc/self/setgroups", "deny", 0) ||
       put("/proc/self/uid_map", "%d %d 1", user) || put("/proc/self/gid_map", "%d %d 1", group))) {
    return -1;
  }
  if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL)) return -1;
  for (const char** path = writable; *path; ++path) {
    if (mount(*path, *path, NULL, MS_BIND | MS_REC, NULL) && errno != ENOENT) return -1;
  }
  FILE* mounts = setmntent("/proc/self/mounts", "re");
  if (!mounts) return -1;
  for (const struct mntent* entry; (entry = getmntent(mounts));) {
    const char** path = writable;
    while (*path && strcmp(*path, entry->mnt_dir)) ++path;
    if (!*path && make_read_only(entry)) return -1;
  }
  // In a chroot, the root is no mount.
  if (!syscall(SYS_faccessat, AT_FDCWD, "/", W_OK)) return fail(EINVAL);
  keep_metadata();  // here it only spares the command some errors
  return drop_privileges();
}
