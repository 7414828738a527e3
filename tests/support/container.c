// Runs a command without what Docker's default profile forbids, and with no capability. With --old first, also
// without seccomp's own system call.
#include <errno.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define DENY(call, error) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)

int main(int count, char** words) {
  int is_old = !strcmp(words[1], "--old");
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      DENY(SYS_unshare, EPERM), DENY(SYS_setns, EPERM), DENY(SYS_mount, EPERM), DENY(SYS_pidfd_getfd, EPERM),
      DENY(SYS_kcmp, EPERM), DENY(SYS_ptrace, EPERM), DENY(SYS_clone3, ENOSYS), DENY(is_old ? SYS_seccomp : -1, ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0}) ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) {
    return 126;
  }
  return execvp(words[1 + is_old], words + 1 + is_old);
}
