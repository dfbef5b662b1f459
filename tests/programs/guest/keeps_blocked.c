// Leaves a blocked signal pending while it calls `square`, which is linked only then.
#include "../whereabouts.h"
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int square(int n);

static void *call(void *unused) {
  printf("%d ", square(3));
  return NULL;
}

int main(int argc, char **argv) {
  say_where();
  sigset_t user;
  sigemptyset(&user);
  sigaddset(&user, SIGUSR1);
  sigprocmask(SIG_BLOCK, &user, NULL);
  kill(getpid(), SIGUSR1);
  pthread_t thread;
  if (strcmp(argv[argc - 1], "main") == 0)
    call(NULL);
  else if (pthread_create(&thread, NULL, call, NULL) == 0)
    pthread_join(thread, NULL);
  int got;
  printf("%d", sigwait(&user, &got) == 0 && got == SIGUSR1);
}
