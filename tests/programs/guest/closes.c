// Closes descriptors that it did not open in the way that $WAY names, and then uses files of its own.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FILES = 8, USUAL_LIMIT = 1024 };

static int is(const char *variable, const char *value) {
  return getenv(variable) && strcmp(getenv(variable), value) == 0;
}

static void close_listed(void) {
  DIR *list = opendir("/proc/self/fd");
  for (struct dirent *entry; (entry = readdir(list));)
    if (atoi(entry->d_name) > 2 && atoi(entry->d_name) != dirfd(list))
      close(atoi(entry->d_name));
  closedir(list);
}

// Gives every number below `end` to a socket on which nothing ever arrives.
static void cover(int end) {
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
  for (int fd = 3; fd < end; fd++)
    if (fd != ends[1])
      dup2(ends[0], fd);
}

static void close_all(void) {
  if (is("WAY", "closefrom"))
    closefrom(3);
  else if (is("WAY", "close_range"))
    close_range(3, ~0u, 0);
  else if (is("WAY", "loop"))
    for (int fd = 3; fd < getdtablesize() && fd < 1 << 16; fd++)
      close(fd);
  else if (is("WAY", "listed"))
    close_listed();
  else if (is("WAY", "small_dup2"))
    cover(64);
  else if (is("WAY", "every_dup2"))
    cover(USUAL_LIMIT - 2 * FILES);
  else if (is("WAY", "raw"))
    syscall(SYS_close_range, 3, ~0u, 0);
  else if (is("WAY", "raw_with_stderr"))
    syscall(SYS_close_range, 2, ~0u, 0);
}

int main(void) {
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  // Time for the executor to start waiting for its next message.
  usleep(20000);
  close_all();
  for (int index = 0; index < FILES; index++) {
    char name[16];
    snprintf(name, sizeof name, "file%d", index);
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    printf("%zd ", write(fd, "mine\n", 5));
    lseek(fd, 0, SEEK_SET);
  }
  usleep(20000);
  if (is("END", "crash"))
    *(volatile int *)8 = 1;
  if (is("END", "exit"))
    exit(5);
  while (is("END", "hang"))
    pause();
  for (int mib = 0; is("END", "hoard") && mib < 1024; mib++) {
    char *volatile block = malloc(1 << 20);
    memset(block, 1, 1 << 20);
    usleep(1000);
  }
  return 7;
}
