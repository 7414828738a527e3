// Tries one thing for each pair of arguments, and prints what came of it.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static int attempt(const char* how, const char* what) {
  int number = atoi(what), stream = socket(AF_INET, SOCK_STREAM, 0), datagram = socket(AF_INET, SOCK_DGRAM, 0);
  struct sockaddr_in port = {AF_INET, htons(number), {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_un path = {AF_UNIX};
  struct mmsghdr message = {{&port, sizeof port, &(struct iovec){"x", 1}, 1}};
  socklen_t size = sizeof port;
  if (!strcmp(how, "own")) {
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (void*)&port, size) || listen(server, 1) || getsockname(server, (void*)&port, &size)) abort();
    return connect(stream, (void*)&port, size);
  }
  if (!strcmp(how, "tcp")) return connect(stream, (void*)&port, size);
  if (!strcmp(how, "fastopen")) return sendto(stream, "x", 1, MSG_FASTOPEN, (void*)&port, size);
  if (!strcmp(how, "udp")) return connect(datagram, (void*)&port, size) ?: write(datagram, "x", 1);
  if (!strcmp(how, "sendto")) return sendto(datagram, "x", 1, 0, (void*)&port, size);
  if (!strcmp(how, "sendmsg")) return sendmsg(datagram, &message.msg_hdr, 0);
  if (!strcmp(how, "sendmmsg")) return sendmmsg(datagram, &message, 1, 0);
  if (!strcmp(how, "unix")) {
    if (*strcpy(path.sun_path, what) == '@') *path.sun_path = 0;
    return connect(socket(AF_UNIX, SOCK_STREAM, 0), (void*)&path, sizeof path.sun_family + strlen(what));
  }
  if (!strcmp(how, "kill")) return kill(number, SIGTERM);
  if (!strcmp(how, "tgkill")) return syscall(SYS_tgkill, number, number, SIGTERM);
  if (!strcmp(how, "sigqueue")) return sigqueue(number, SIGTERM, (union sigval){0});
  if (!strcmp(how, "pidfd")) return syscall(SYS_pidfd_send_signal, syscall(SYS_pidfd_open, number, 0), SIGTERM, 0, 0);
  abort();
}

int main(int count, char** words) {
  for (int at = 1; at + 1 < count; at += 2) puts(attempt(words[at], words[at + 1]) < 0 ? strerror(errno) : "done");
}
