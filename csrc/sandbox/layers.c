#include "layers.h"

enum { MOST_PREFIXES = 32, MOST_LINKS = 40 };

static struct { const char *prefix, *layer; } table[MOST_PREFIXES];
static int prefixes = -1;

// Another library's constructor may open a file before this one has run.
__attribute__((constructor)) static void read_table(void) {
  static char text[4 * PATH_MAX];
  if (prefixes >= 0) return;
  prefixes = 0;
  snprintf(text, sizeof text, "%s", getenv("_TORCHEXT_LAYERS") ?: "");
  for (char* rest = text; prefixes < MOST_PREFIXES; ++prefixes) {
    table[prefixes].prefix = strsep(&rest, "\n");
    const char* layer = strsep(&rest, "\n");
    if (!layer) break;
    table[prefixes].layer = *layer ? layer : NULL;
  }
}

static bool is_under(const char* path, const char* prefix) {
  size_t length = strlen(prefix);
  return !strncmp(path, prefix, length) && (!path[length] || path[length] == '/');
}

static const char* layer_of(const char* path) {
  for (int row = 0; row < prefixes; ++row) {
    if (is_under(path, table[row].prefix)) return table[row].layer;
  }
  return NULL;
}

int in_layer(char* out, const char* layer, const char* tree, const char* path) {
  if (strlen(layer) + strlen(tree) + strlen(path) >= PATH_MAX) return fail(ENAMETOOLONG);
  strcpy(stpcpy(stpcpy(out, layer), tree), path);
  return 0;
}

mode_t mode_of(const char* real) {
  struct stat status;
  return syscall(SYS_newfstatat, AT_FDCWD, real, &status, AT_SYMLINK_NOFOLLOW) ? 0 : status.st_mode;
}

// The length of the `new` tree that `path` lies in, or 0.
static size_t tree_of(const char* path) {
  for (int row = 0; row < prefixes; ++row) {
    const char* layer = table[row].layer;
    if (layer && is_under(path, layer) && is_under(path + strlen(layer), "/new")) return strlen(layer) + strlen("/new");
  }
  return 0;
}

void as_seen(char* path) {
  size_t length = tree_of(path);
  if (length) memmove(path, path[length] ? path + length : "/", strlen(path + length) + 1 + !path[length]);
}

int name_of(int directory, char* path) {
  char link[32];
  read_table();
  snprintf(link, sizeof link, "/proc/self/fd/%d", directory);
  long length = directory == AT_FDCWD ? syscall(SYS_getcwd, path, PATH_MAX)
                                      : syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
  if (length < 0) return -1;
  if (directory != AT_FDCWD) path[length] = 0;
  as_seen(path);
  return 0;
}

// Python's imports walk the same directories thousands of times, and the command cannot change the user's.
static mode_t users_mode(const char* path) {
  static _Thread_local char known[PATH_MAX];
  if (is_under(known, path)) return S_IFDIR | 0755;
  mode_t mode = mode_of(path);
  if (S_ISDIR(mode) && path[1]) strcpy(known, path);
  return mode;
}

// Fills in what is at `path`. Returns its layer if that has nothing at or below it, to pass as `empty`.
static const char* look(Place* place, const char* empty) {
  const char *path = *place->path ? place->path : "/", *layer = place->layer = layer_of(path);
  mode_t made = 0, gone = 0;
  if (layer && layer != empty && !in_layer(place->real, layer, "/gone", path)) {
    gone = mode_of(place->real) ?: errno == ENOTDIR ? S_IFREG : 0;
    in_layer(place->real, layer, "/new", path);
    made = mode_of(place->real);
  }
  mode_t own = S_ISREG(gone) ? 0 : layer ? users_mode(path) : mode_of(path);
  place->mode = made ?: own;
  place->covers = layer && own;
  place->is_users = place->covers && !made;
  if (!made) strcpy(place->real, path);
  return made || gone ? NULL : layer;
}

int locate(int directory, const char* path, bool follow, Place* place) {
  char rest[PATH_MAX], text[PATH_MAX] = "";
  read_table();
  if (!path || !*path) return fail(path ? ENOENT : EFAULT);
  if ((*path != '/' && name_of(directory, text)) || in_layer(rest, text, "/", path)) return -1;
  place->path[0] = place->is_orphan = place->is_kernels = 0;
  place->mode = S_IFDIR;
  const char* empty = NULL;
  int links = 0;
  for (char* next = rest; *(next += strspn(next, "/"));) {
    size_t length = strcspn(next, "/"), end = strlen(place->path);
    if (!S_ISDIR(place->mode) && place->mode) return fail(ENOTDIR);
    if (!end && (is_under(next, "proc") || (is_under(next, "dev") && !is_under(next, "dev/shm")))) {
      *place = (Place){.mode = S_IFCHR, .is_kernels = true};
      return in_layer(place->path, "/", "", next) ?: in_layer(place->real, "/", "", next);
    }
    bool is_dot = !strncmp(next, ".", length), is_up = !is_dot && !strncmp(next, "..", length);
    if (!place->mode && (is_dot || is_up)) return fail(ENOENT);
    place->is_orphan = !place->mode;
    if (is_up) {
      *(strrchr(place->path, '/') ?: place->path) = 0;
    } else if (!is_dot) {
      if (end + length + 2 > PATH_MAX) return fail(ENAMETOOLONG);
      place->path[end] = '/';
      *(char*)mempcpy(place->path + end + 1, next, length) = 0;
    }
    next += length;
    bool is_tree = tree_of(place->path);  // as in $TMPDIR, or the $0 of a script that the command wrote
    if (is_tree) *place->path = 0;
    empty = look(place, is_up || is_tree ? NULL : empty);
    if (S_ISLNK(place->mode) && (follow || *next)) {
      long size = syscall(SYS_readlinkat, AT_FDCWD, place->real, text, PATH_MAX - 1);
      if (size < 0 || ++links > MOST_LINKS) return fail(ELOOP);
      if (size + strlen(next) >= PATH_MAX) return fail(ENAMETOOLONG);
      strcpy(text + size, next);
      next = strcpy(rest, text);
      place->path[*next == '/' ? 0 : end] = 0;
      empty = look(place, NULL);
    }
  }
  if (!*place->path) look(place, layer_of("/")), strcpy(place->path, "/");
  return 0;
}

const char* existing(int directory, const char* path, bool follow, Place* place) {
  if (locate(directory, path, follow, place)) return NULL;
  return place->mode ? place->real : (errno = ENOENT, NULL);
}

static void make_parents(char* real, const char* layer) {
  for (char* slash = real + strlen(layer); (slash = strchr(slash + 1, '/'));) {
    *slash = 0;
    syscall(SYS_mkdirat, AT_FDCWD, real, 0777);
    *slash = '/';
  }
}

int prepare(Place* place) {
  if (!place->layer) return 0;
  if (in_layer(place->real, place->layer, "/new", place->path)) return -1;
  make_parents(place->real, place->layer);
  return 0;
}

int hide(const Place* place) {
  char mark[PATH_MAX], aside[PATH_MAX];
  if (!place->covers) return 0;
  if (in_layer(mark, place->layer, "/gone", place->path)) return -1;
  make_parents(mark, place->layer);
  if (S_ISDIR(mode_of(mark)) && !in_layer(aside, mark, ".torchext", "")) {  // the marks of what it held
    syscall(SYS_renameat2, AT_FDCWD, mark, AT_FDCWD, aside, 0);
  }
  int file = syscall(SYS_openat, AT_FDCWD, mark, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  return file < 0 ? -1 : close(file);
}
