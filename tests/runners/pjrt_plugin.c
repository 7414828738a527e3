/* A PJRT plugin with the fault that a -D option names. */
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <unistd.h>

#ifndef MAJOR
#define MAJOR 0
#endif
#ifndef SIZE
#define SIZE sizeof(struct api)
#endif
#ifndef INITIALIZE
#define INITIALIZE return NULL
#endif
#ifndef TABLE
#define TABLE &table
#endif

struct message_args { size_t size; void *extension; const char *error, *message; size_t length; };

struct api {
  size_t size;
  void *extension;
  size_t version_size;
  void *version_extension;
  int major, minor;
  void (*destroy)(void *);
  void (*message)(struct message_args *);
  void *code;
  const void *(*initialize)(void *);
};

static void destroy(void *args) {}
static void message(struct message_args *args) { args->message = args->error; args->length = 9; }
static const void *initialize(void *args) { puts("plugins print things"); fflush(stdout); INITIALIZE; }
static const struct api table = {SIZE, NULL, 24, NULL, MAJOR, 54, destroy, message, NULL, initialize};

const struct api *GetPjrtApi(void) { return TABLE; }
