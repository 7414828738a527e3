// Stops an LLVM tool before its `main`, and forks it for each command. Loading LLVM costs as much as a small kernel.
// On the socket $_TORCHEXT_FORKS, a message holds a command's words, each with a NUL. The answer is a wait status.
// One status comes before any command. A program that is not LLVM's, such as a wrapper, sends none and runs as usual.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef int Main(int, char**, char**);
typedef int Start(Main*, int, char**, void*, void*, void*, void*);

static Main* tool;

static int serve(int argc, char** argv, char** variables) {
  const char* number = getenv("_TORCHEXT_FORKS");
  if (!number) return tool(argc, argv, variables);
  int parent = atoi(number), status = 0;
  unsetenv("_TORCHEXT_FORKS");
  if (!dlsym(RTLD_DEFAULT, "_ZN4llvm4errsEv")) return tool(argc, argv, environ);

  static char command[1 << 16], *words[sizeof command + 1];
  for (;;) {
    if (send(parent, &status, sizeof status, MSG_NOSIGNAL) < 0) _exit(1);
    ssize_t size = recv(parent, command, sizeof command, MSG_TRUNC);
    if (size <= 0 || size >= (ssize_t)sizeof command) _exit(1);
    pid_t child = fork();
    if (child == 0) {
      close(parent);
      argc = 0;
      for (char* word = command; word < command + size; word += strlen(word) + 1) words[argc++] = word;
      return tool(argc, words, environ);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0) _exit(1);
  }
}

int __libc_start_main(Main* main, int argc, char** argv, void* init, void* fini, void* loader_fini, void* stack) {
  tool = main;
  return ((Start*)dlsym(RTLD_NEXT, "__libc_start_main"))(serve, argc, argv, init, fini, loader_fini, stack);
}
