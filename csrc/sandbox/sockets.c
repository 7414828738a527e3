// Sockets and signals in the command's view. The keeper of watch.c decides what they may reach.

#include <netdb.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "layers.h"

// A signal can interrupt the wait for the keeper, and nobody expects that of these.
EXPORT int kill(pid_t pid, int number) { return TEMP_FAILURE_RETRY(syscall(SYS_kill, pid, number)); }
EXPORT int killpg(pid_t group, int number) { return group < 0 ? fail(EINVAL) : kill(-group, number); }

// Unix sockets

#define THROUGH "/proc/self/fd/"  // and an open directory, for a real path that is too long for an address
enum { BEFORE_PATH = offsetof(struct sockaddr_un, sun_path) };

typedef struct {
  const struct sockaddr* address;
  socklen_t size;
  int directory;
  struct sockaddr_un real;
} Address;

static int redirect(Address* to, bool is_new) {
  const struct sockaddr_un* given = (const void*)to->address;
  char path[sizeof given->sun_path + 1] = "";
  Place place;
  to->directory = -1;
  if (!given || to->size <= BEFORE_PATH || to->size > sizeof *given || given->sun_family != AF_UNIX) return 0;
  if (!*(char*)memcpy(path, given->sun_path, to->size - BEFORE_PATH)) return 0;
  if (!(is_new ? vacant(AT_FDCWD, path, &place) : existing(AT_FDCWD, path, true, &place))) {
    return fail(errno == EEXIST ? EADDRINUSE : errno);
  }
  if (!strcmp(place.real, place.path) && mode_of(path)) return 0;
  char *out = to->real.sun_path, *name = strrchr(place.real, '/');
  to->address = (void*)&to->real, to->size = sizeof to->real, to->real.sun_family = AF_UNIX;
  if (snprintf(out, sizeof given->sun_path, "%s", place.real) < (int)sizeof given->sun_path) return 0;
  *name++ = 0;
  to->directory = syscall(SYS_openat, AT_FDCWD, place.real, O_PATH | O_CLOEXEC);
  int length = snprintf(out, sizeof given->sun_path, THROUGH "%d/%s", to->directory, name);
  return length < (int)sizeof given->sun_path ? 0 : (close(to->directory), fail(ENAMETOOLONG));
}

static long finish(const Address* to, long result) {
  int error = errno;
  if (to->directory >= 0) close(to->directory);
  return errno = error, result;
}

// Its directory stays open, for `getsockname`.
EXPORT int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  Address to = {.address = address.__sockaddr__, .size = size};
  return redirect(&to, true) ?: syscall(SYS_bind, socket, to.address, to.size);
}

EXPORT int getsockname(int socket, __SOCKADDR_ARG address, socklen_t* size) {
  struct sockaddr_un* found = address.__sockaddr_un__;
  socklen_t room = size ? *size : 0;
  char path[PATH_MAX], *name;
  if (syscall(SYS_getsockname, socket, found, size)) return -1;
  if (room < sizeof *found || *size <= BEFORE_PATH || found->sun_family != AF_UNIX || *found->sun_path != '/') return 0;
  snprintf(path, sizeof found->sun_path + 1, "%.*s", (int)(*size - BEFORE_PATH), found->sun_path);
  if (strncmp(path, THROUGH, strlen(THROUGH))) as_seen(path);
  else if (name_of(strtol(found->sun_path + strlen(THROUGH), &name, 10), path)) return 0;
  else strncat(path, name, sizeof found->sun_path);
  if (strlen(path) < sizeof found->sun_path) *size = stpcpy(found->sun_path, path) + 1 - (char*)found;
  return 0;
}

EXPORT ssize_t sendto(int socket, const void* data, size_t length, int flags, __CONST_SOCKADDR_ARG address,
                      socklen_t size) {
  Address to = {.address = address.__sockaddr__, .size = size};
  return redirect(&to, false) ?: finish(&to, LIBC(sendto)(socket, data, length, flags, to.address, to.size));
}

// The internet

static int option(int socket, int level, int name) {
  int value = 0;
  getsockopt(socket, level, name, &value, &(socklen_t){name == TCP_INFO && level == SOL_TCP ? 1 : sizeof value});
  return value;
}

EXPORT int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  Address to = {.address = address.__sockaddr__, .size = size};
  int failed = redirect(&to, false), error = errno;
  while (!failed && (failed = LIBC(connect)(socket, to.address, to.size))) {
    error = errno;
    int state = error == EINTR ? option(socket, SOL_TCP, TCP_INFO) : TCP_SYN_SENT;
    failed = state && state != TCP_CLOSE;  // or else only the wait for the keeper was interrupted
  }
  if (failed && error == ECONNREFUSED && option(socket, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_UDP) {
    // Programs learn their own address like this, and send nothing. Nobody can listen on port 0.
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    failed = syscall(SYS_connect, socket, to.address->sa_family == AF_INET ? (void*)&v4 : &v6, sizeof v6);
  }
  return finish(&to, failed ? fail(error) : 0);
}

static bool is_from_elsewhere(int connection) {
  union { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; } near = {0}, far = {0};
  syscall(SYS_getsockname, connection, &near, &(socklen_t){sizeof near});
  syscall(SYS_getpeername, connection, &far, &(socklen_t){sizeof far});
  bool is_v4 = far.any.sa_family == AF_INET;
  if (!is_v4 && far.any.sa_family != AF_INET6) return false;
  const uint8_t* v4 = is_v4 ? (uint8_t*)&far.v4.sin_addr : far.v6.sin6_addr.s6_addr + 12;
  if ((is_v4 || IN6_IS_ADDR_V4MAPPED(&far.v6.sin6_addr)) && *v4 == IN_LOOPBACKNET) return false;
  return is_v4 ? memcmp(&near.v4.sin_addr, v4, 4) : memcmp(&near.v6.sin6_addr, &far.v6.sin6_addr, 16);
}

// Another machine must not take a server that answers with zeros for the real one.
EXPORT int accept4(int socket, __SOCKADDR_ARG address, socklen_t* size, int flags) {
  int connection;
  while ((connection = LIBC(accept4)(socket, address, size, flags)) >= 0 && is_from_elsewhere(connection)) {
    close(connection);
  }
  return connection;
}
EXPORT int accept(int socket, __SOCKADDR_ARG address, socklen_t* size) { return accept4(socket, address, size, 0); }

// The kernel sees addresses, and users think in names. So the keeper hears of each look-up, before and after.
EXPORT int getaddrinfo(const char* name, const char* service, const struct addrinfo* hints, struct addrinfo** found) {
  char text[4096], own[HOST_NAME_MAX + 1] = "";
  bool is_name = name && !(hints && hints->ai_flags & AI_NUMERICHOST);
  int length = snprintf(text, sizeof text, "?\n%.300s\n%.40s", is_name ? name : "", service ?: "");
  TEMP_FAILURE_RETRY(tell(text));
  int failure = LIBC(getaddrinfo)(name, service, hints, found);
  if (failure && is_name && !gethostname(own, sizeof own) && !strcmp(name, own)) {
    failure = LIBC(getaddrinfo)("localhost", service, hints, found);
  }
  int error = errno;
  *text = '=';
  for (struct addrinfo* each = failure ? NULL : *found; each && length + 100 < (int)sizeof text; each = each->ai_next) {
    text[length++] = '\n', text[length] = 0;
    getnameinfo(each->ai_addr, each->ai_addrlen, text + length, 99, NULL, 0, NI_NUMERICHOST);
    length += strlen(text + length);
  }
  TEMP_FAILURE_RETRY(tell(text));
  return errno = error, failure;
}
