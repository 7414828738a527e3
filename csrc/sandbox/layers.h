// A command's private view of the file system, without a mount.
//
// A layer is a directory with two trees. `new/PATH` is what the command made of PATH. A file at `gone/PATH`
// hides the user's PATH and all below it, and a FIFO there keeps it out of listings. _TORCHEXT_LAYERS has pairs
// of lines: a prefix, then its layer, or nothing where it is written in place. The first prefix that matches counts.
//
// This only lets the command go on. What keeps it from the world is in locks.c and watch.c.
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
// The same function under another of libc's names, whatever type the headers give that.
#define ALIAS(name, function) __asm__(".globl " #name "\n.set " #name ", " #function);
#define LIBC(name) ({ static __typeof__(name)* found; found ? found : (found = dlsym(RTLD_NEXT, #name)); })

// As a system call's sixth argument, this says that its path lies in a layer.
#define CHECKED 0x74786c79L
// How the name of an unfinished copy begins. No listing shows it.
#define UNFINISHED ".torchext-copy-"

typedef struct {
  char path[PATH_MAX];  // as the command sees it, absolute and without links
  char real[PATH_MAX];  // where that is
  const char* layer;    // null where it is written in place
  mode_t mode;          // 0 if it does not exist
  bool is_users;        // `real` is the user's own file
  bool covers;          // the user has a file there that is not hidden
  bool is_orphan;       // its directory does not exist
  bool is_kernels;      // under /proc or /dev, whose links only the kernel can follow
} Place;

static inline int fail(int error) { return errno = error, -1; }

int locate(int directory, const char* path, bool follow, Place* place);
// The real path of something that exists, or null with errno set.
const char* existing(int directory, const char* path, bool follow, Place* place);
// The real path for something that is to be made, or null with errno set.
const char* vacant(int directory, const char* path, Place* place);
// Between real paths. `to` appears whole or not at all, and replaces nothing.
int copy_file(const char* from, const char* to, bool is_emptied);
// Gives the layer its own copy of a file of the user's.
int copy_up(Place* place, bool is_emptied);
// Points `real` at the layer, and makes the directories above it there.
int prepare(Place* place);
// Hides the user's file at this place.
int hide(const Place* place);
// The path that the command knows an open directory by.
int name_of(int directory, char* path);
// Turns a path within a layer into the one that it stands for.
void as_seen(char* path);
// Tells the keeper of watch.c something, as a connect on no descriptor.
static inline long tell(const char* text) { return syscall(SYS_connect, -1, text, strlen(text)); }
int in_layer(char* out, const char* layer, const char* tree, const char* path);
mode_t mode_of(const char* real);
