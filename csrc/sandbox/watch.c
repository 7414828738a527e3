// The kernel asks a keeper about each call that could reach another process or machine, whatever program makes it.
//
// This is seccomp's user notification, which needs Linux 5.5 and no privilege. The keeper is sandbox/watch.py.

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "layers.h"

#if defined(__x86_64__)
#define PROCESSOR AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define PROCESSOR AUDIT_ARCH_AARCH64
#endif

// These are newer than some builders' headers.
enum { PIDFD_SEND_SIGNAL = 424, IO_URING_SETUP, GO_ON = 1, WAIT_KILLABLE = 1 << 5 };
enum { ALWAYS = -1, ABSENT = -2, IF_ASKED = -3 };

// `when` is one of those three, or the argument that makes the call harmless if it is 0.
#define CALL(name, when) {#name, SYS_##name, when}
static const struct { const char* name; int number, when; } calls[] = {
    CALL(connect, ALWAYS), CALL(sendto, 4), CALL(sendmsg, ALWAYS), CALL(sendmmsg, ALWAYS),
    CALL(kill, 1), CALL(tkill, 1), CALL(tgkill, 2), CALL(rt_sigqueueinfo, 1), CALL(rt_tgsigqueueinfo, 2),
    {"pidfd_send_signal", PIDFD_SEND_SIGNAL, 1}, CALL(ptrace, 0), CALL(process_vm_writev, ALWAYS),
    CALL(prlimit64, 2), CALL(setpriority, ALWAYS), CALL(ioprio_set, ALWAYS), CALL(sched_setaffinity, 0),
    CALL(sched_setscheduler, 0), CALL(sched_setparam, 0), CALL(sched_setattr, 0),
    CALL(shmget, ALWAYS), CALL(shmat, ALWAYS), CALL(shmctl, ALWAYS),
    CALL(semget, ALWAYS), CALL(semop, ALWAYS), CALL(semtimedop, ALWAYS), CALL(semctl, ALWAYS),
    CALL(msgget, ALWAYS), CALL(msgsnd, ALWAYS), CALL(msgrcv, ALWAYS), CALL(msgctl, ALWAYS),
    CALL(mq_open, ABSENT), CALL(mq_unlink, ABSENT), {"io_uring_setup", IO_URING_SETUP, ABSENT},  // it would pass by
    CALL(execve, IF_ASKED), CALL(execveat, IF_ASKED),
};
enum { CALLS = sizeof calls / sizeof *calls };

// Holds for this thread and all that it starts. Returns the descriptor on which the keeper hears of their calls.
EXPORT int torchext_watch(int hears_of_programs) {
#define ADD(...) filter[program.len++] = (struct sock_filter)__VA_ARGS__
#define LOAD(offset) ADD(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset))
#define UNLESS(value, skipped) ADD(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skipped))
#define RETURN(verdict) ADD(BPF_STMT(BPF_RET | BPF_K, verdict))
  struct sock_filter filter[CALLS * 7 + 5];
  struct sock_fprog program = {0, filter};
  LOAD(offsetof(struct seccomp_data, arch));
  ADD(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PROCESSOR, 1, 0));
  RETURN(SECCOMP_RET_ERRNO | ENOSYS);  // a 32-bit program's calls have other numbers
  LOAD(offsetof(struct seccomp_data, nr));
  for (int at = 0; at < CALLS; ++at) {
    int when = calls[at].when;
    if (when == IF_ASKED && !hears_of_programs) continue;
    UNLESS(calls[at].number, when < 0 ? 1 : 6);
    if (when >= 0) {
      size_t argument = offsetof(struct seccomp_data, args) + 8 * when;
      LOAD(argument), UNLESS(0, 3), LOAD(argument + 4), UNLESS(0, 1), RETURN(SECCOMP_RET_ALLOW);
    }
    RETURN(when == ABSENT ? SECCOMP_RET_ERRNO | ENOSYS : SECCOMP_RET_USER_NOTIF);
  }
  RETURN(SECCOMP_RET_ALLOW);
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) return -1;
  int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER;
  int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | WAIT_KILLABLE, &program);  // from Linux 5.19
  return listener >= 0 ? listener : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
}

// In a watched thread: whether the keeper can read a child's memory, and let its calls go on.
EXPORT int torchext_try_watch(void) {
  int status;
  pid_t child = vfork();
  if (!child) _exit(tell("!") || syscall(SYS_kill, syscall(SYS_getpid), SIGCONT) ? errno : 0);
  return child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 ? -1 : status ? fail(WEXITSTATUS(status)) : 0;
}

// Waits for a call, and returns its name. `call` gets its ID, its thread and its six arguments.
EXPORT const char* torchext_hear(int listener, uint64_t call[8]) {
  struct seccomp_notif heard = {0};
  if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &heard)) return NULL;
  call[0] = heard.id, call[1] = heard.pid;
  memcpy(call + 2, heard.data.args, sizeof heard.data.args);
  int at = 0;
  while (calls[at].number != heard.data.nr) ++at;
  return calls[at].name;
}

// The call goes on, or else it returns `result`, which is minus an errno for a failure.
EXPORT void torchext_answer(int listener, const uint64_t call[8], int goes_on, int result) {
  struct seccomp_notif_resp answer = {call[0], result < 0 ? 0 : result, result < 0 ? result : 0, goes_on ? GO_ON : 0};
  if (ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer) && goes_on) torchext_answer(listener, call, 0, -ENOSYS);
}
