// Passes for an executor of a released LLVM, and starts $EXECUTOR as the development line would.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static int relay(int from, int to) {
  char bytes[4096];
  ssize_t len = read(from, bytes, sizeof bytes);
  return len > 0 && write(to, bytes, len) == len;
}

int main(int argc, char **argv) {
  int input, output, ends[2];
  char channel[32];
  if (argc != 2 || sscanf(argv[1], "filedescs=%d,%d", &input, &output) != 2 ||
      socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
    return 1;
  snprintf(channel, sizeof channel, "socket:adopt=%d", ends[1]);
  if (fork() == 0) {
    close(ends[0]);
    return execl(getenv("EXECUTOR"), getenv("EXECUTOR"), channel, (char *)NULL);
  }
  close(ends[1]);
  struct pollfd ready[] = {{input, POLLIN, 0}, {ends[0], POLLIN, 0}};
  while (poll(ready, 2, -1) > 0 &&
         (ready[0].revents ? relay(input, ends[0]) : relay(ends[0], output)))
    continue;
}
