// Starting programs and loading libraries, in the command's view. These may run after vfork, so none allocates.

#include <spawn.h>
#include <stdarg.h>

#include "layers.h"

typedef struct {
  const char* path;
  char *const *words, *const *variables;
  bool searches;  // in PATH
  bool spawns;    // with the rest, or else it replaces this process
  pid_t* pid;
  const posix_spawn_file_actions_t* actions;
  const posix_spawnattr_t* attributes;
} Start;

static const char* library = "";

__attribute__((constructor)) static void find_library(void) {
  Dl_info found;
  if (dladdr(&library, &found)) library = found.dli_fname;
  LIBC(execvpe), LIBC(posix_spawn);
}

// A program keeps the name that it was given where it can, since it may look at that.
static const char* runnable(const char* path, char* buffer) {
  Place place;
  if (!path || !strchr(path, '/') || !existing(AT_FDCWD, path, true, &place)) return path;
  bool is_as_named = place.is_users ? mode_of(path) : !place.layer;
  return is_as_named ? path : strcpy(buffer, place.real);
}

static const char* in_path(const char* name, char* buffer) {
  struct stat status;
  for (const char *start = getenv("PATH") ?: "/bin:/usr/bin", *end = start; *end; start = end + 1) {
    end = strchrnul(start, ':');
    snprintf(buffer, PATH_MAX, "%.*s%s/%s", (int)(end - start), start, end == start ? "." : "", name);
    if (!access(buffer, X_OK) && !stat(buffer, &status) && S_ISREG(status.st_mode)) return buffer;
  }
  return NULL;
}

static size_t count(char* const* list) {
  size_t length = 0;
  while (list && list[length]) ++length;
  return length;
}

// A script that sets LD_PRELOAD for its allocator does not mean to leave the layer.
static int launch(const Start* start, const char* real, char* const words[]) {
  size_t length = count(start->variables), kept = 0;
  char* variables[length + 2];
  const char* others = "";
  bool has_layers = false;
  for (size_t at = 0; at < length; ++at) {
    char* variable = start->variables[at];
    has_layers |= !strncmp(variable, "_TORCHEXT_LAYERS=", 17);
    if (strncmp(variable, "LD_PRELOAD=", 11)) variables[kept++] = variable;
    else others = variable + 11;
  }
  char preload[strlen(library) + strlen(others) + 13];
  stpcpy(stpcpy(stpcpy(stpcpy(preload, "LD_PRELOAD="), others), " "), library);
  variables[kept] = preload, variables[kept + 1] = NULL;
  char* const* chosen = has_layers && !strstr(others, library) ? variables : start->variables;
  if (start->spawns) return LIBC(posix_spawn)(start->pid, real, start->actions, start->attributes, words, chosen);
  return start->searches ? LIBC(execvpe)(real, words, chosen) : syscall(SYS_execve, real, words, chosen);
}

static int begin(const Start* start) {
  char found[PATH_MAX], program[PATH_MAX], line[256] = "";
  const char* path = start->searches && !strchr(start->path, '/') ? in_path(start->path, found) : start->path;
  if (!path || !existing(AT_FDCWD, path, true, &(Place){0})) return start->spawns ? ENOENT : fail(ENOENT);
  const char* real = runnable(path, program);

  // The kernel would look for a script's interpreter, such as a new environment's Python, outside the layer.
  int file = access(real, X_OK) ? -1 : open(real, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  bool is_script = file >= 0 && pread(file, line, sizeof line - 1, 0) > 2 && !memcmp(line, "#!", 2);
  if (file >= 0) close(file);
  char *rest = line + 2, interpreter[PATH_MAX];
  *strchrnul(line, '\n') = 0;
  rest += strspn(rest, " \t");
  char* name = strsep(&rest, " \t");
  if (!is_script || runnable(name, interpreter) == name) return launch(start, real, start->words);
  size_t length = count(start->words), at = 0;
  char* words[length + 4];
  words[at++] = name;
  if (rest && *(rest += strspn(rest, " \t"))) words[at++] = rest;
  words[at++] = (char*)path;
  for (size_t next = 1; next < length; ++next) words[at++] = start->words[next];
  words[at] = NULL;
  return launch(start, interpreter, words);
}

EXPORT int execve(const char* path, char* const words[], char* const variables[]) {
  return begin(&(Start){.path = path, .words = words, .variables = variables});
}
EXPORT int execvpe(const char* path, char* const words[], char* const variables[]) {
  return begin(&(Start){.path = path, .words = words, .variables = variables, .searches = true});
}
EXPORT int execv(const char* path, char* const words[]) { return execve(path, words, environ); }
EXPORT int execvp(const char* path, char* const words[]) { return execvpe(path, words, environ); }

#define FROM_A_LIST(name, function)                                                          \
  EXPORT int name(const char* path, const char* first, ...) {                                \
    va_list more, again;                                                                     \
    size_t length = 1;                                                                       \
    va_start(more, first), va_copy(again, more);                                             \
    while (va_arg(more, char*)) ++length;                                                    \
    char* words[length + 1];                                                                 \
    for (size_t at = 0; at <= length; ++at) words[at] = at ? va_arg(again, char*) : (char*)first; \
    va_end(more), va_end(again);                                                             \
    return function(path, words);                                                            \
  }
FROM_A_LIST(execl, execv)
FROM_A_LIST(execlp, execvp)

#define SPAWN(name, searches)                                                                        \
  EXPORT int name(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,           \
                  const posix_spawnattr_t* attributes, char* const words[], char* const variables[]) { \
    return begin(&(Start){path, words, variables, searches, true, pid, actions, attributes});        \
  }
SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

// The loader searches the run path of whatever called it, so this must end in a jump.
EXPORT void* dlopen(const char* path, int flags) {
  static _Thread_local char buffer[PATH_MAX];
  return LIBC(dlopen)(runnable(path, buffer), flags);
}
