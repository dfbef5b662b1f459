// Leaves all that C can for its end. With the argument "exit" it calls that, and with "crash" a
// handler crashes.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static FILE *buffered, *through_cookie;
static char buffer[512], stdout_buffer[512];
static int variable = 1;

static void late(void) { puts("registered during the end"); }
static void first(void) { fputs("from a handler\n", buffered), puts("first"), atexit(late); }
static void second(int status, void *text) { printf("%s, status %d\n", (char *)text, status); }
static void third(void) { puts("third"); }
static void never(void) { puts("this must not run"); }
static void never_for_key(void *value) { never(); }
static void forked(void) { variable += 10; }
static void on_signal(int number) { never(); }
static void crash(void) { prctl(PR_SET_DUMPABLE, 0), raise(SIGSEGV); }

static ssize_t write_twice(void *descriptor, const char *bytes, size_t len) {
  return write(*(int *)descriptor, bytes, len) < 0 ? 0 : write(*(int *)descriptor, bytes, len);
}

int main(int argc, char **argv, char **envp) {
  const char *way = argc ? argv[argc - 1] : "";
  setvbuf(stdout, stdout_buffer, _IOFBF, sizeof stdout_buffer);
  printf("envp is environ: %d\n", envp == environ);

  pthread_atfork(0, 0, forked);
  int status;
  if (fork() == 0)
    _exit(variable);
  wait(&status);
  printf("the child had %d, the parent has %d\n", WEXITSTATUS(status), variable);

  buffered = fopen("buffered.txt", "w");
  setvbuf(buffered, buffer, _IOFBF, sizeof buffer);
  fputs("from main\n", buffered);
  static int descriptor;
  descriptor = fileno(fopen("cookie.txt", "w"));
  through_cookie = fopencookie(&descriptor, "w", (cookie_io_functions_t){.write = write_twice});
  fputs("echo\n", through_cookie);

  static pthread_key_t key;
  pthread_key_create(&key, never_for_key);
  pthread_setspecific(key, &key);
  at_quick_exit(never);
  signal(SIGUSR1, on_signal);
  putenv("LEFT_BY_THE_PROGRAM=yes");

  atexit(first);
  on_exit(second, "second");
  atexit(third);
  if (!strcmp(way, "crash"))
    atexit(crash);
  if (!strcmp(way, "exit"))
    exit(0);
  return 3;
}
