// A directory lists what its layer has, and then what the user's has that is neither hidden nor covered.

#include <dirent.h>

#include "layers.h"

enum { MOST_DESCRIPTORS = 1 << 16 };

typedef struct {
  Place place;
  DIR *made, *own;
} Listing;

static Listing* listings[MOST_DESCRIPTORS];

static Listing** slot_of(DIR* stream) {
  static Listing* none;
  return stream && dirfd(stream) < MOST_DESCRIPTORS ? &listings[dirfd(stream)] : &none;
}

EXPORT DIR* fdopendir(int directory) {
  char gone[PATH_MAX];
  DIR* stream = LIBC(fdopendir)(directory);
  Listing* listing = stream && directory < MOST_DESCRIPTORS ? calloc(1, sizeof *listing) : NULL;
  if (!listing) return stream;
  Place* place = &listing->place;
  if (!locate(directory, ".", true, place) && place->covers &&
      !in_layer(gone, place->layer, "/gone", place->path) && (!place->is_users || mode_of(gone))) {
    listing->made = place->is_users ? NULL : LIBC(opendir)(place->real);
    listing->own = LIBC(opendir)(place->path);
    listings[directory] = listing;
  } else {
    free(listing);
  }
  return stream;
}

EXPORT DIR* opendir(const char* path) {
  int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return directory < 0 ? NULL : fdopendir(directory);
}

static bool is_shown(const Listing* listing, const char* name) {
  char path[PATH_MAX], real[PATH_MAX];
  const char* layer = listing->place.layer;
  if (in_layer(path, listing->place.path, "/", name)) return true;
  mode_t mark = in_layer(real, layer, "/gone", path) ? 0 : mode_of(real);
  if (mark && !S_ISDIR(mark)) return false;
  return !listing->made || in_layer(real, layer, "/new", path) || !mode_of(real);
}

EXPORT struct dirent* readdir(DIR* stream) {
  Listing* listing = *slot_of(stream);
  if (!listing) return LIBC(readdir)(stream);
  int before = errno;  // callers tell the end from an error by it
  struct dirent* entry = NULL;
  while (listing->made && (entry = LIBC(readdir)(listing->made)) && strstr(entry->d_name, UNFINISHED)) continue;
  while (!entry && listing->own && (entry = LIBC(readdir)(listing->own))) {
    if (!is_shown(listing, entry->d_name)) entry = NULL;
  }
  errno = before;
  return entry;
}
ALIAS(readdir64, readdir)

EXPORT void rewinddir(DIR* stream) {
  Listing* listing = *slot_of(stream);
  if (listing && listing->made) LIBC(rewinddir)(listing->made);
  if (listing && listing->own) LIBC(rewinddir)(listing->own);
  LIBC(rewinddir)(stream);
}

EXPORT int closedir(DIR* stream) {
  Listing* listing = *slot_of(stream);
  if (listing) {
    *slot_of(stream) = NULL;
    if (listing->made) LIBC(closedir)(listing->made);
    if (listing->own) LIBC(closedir)(listing->own);
    free(listing);
  }
  return LIBC(closedir)(stream);
}
