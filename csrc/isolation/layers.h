// A command's private view of the file system, without a mount.
//
// A layer is a directory with two trees. `new/PATH` is what the command made of PATH. A file at `gone/PATH`
// hides the user's PATH and all below it. _TORCHEXT_LAYERS has pairs of lines: a prefix, then its layer, or
// nothing where it is written in place. The first prefix that matches counts.
//
// This only lets the command go on. What keeps the user's files is in locks.c.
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
// Points `real` at the layer, and makes the directories above it there.
int prepare(Place* place);
// Hides the user's file at this place.
int hide(const Place* place);
// The path that the command knows an open directory by.
int name_of(int directory, char* path);
int in_layer(char* out, const char* layer, const char* tree, const char* path);
mode_t mode_of(const char* real);
