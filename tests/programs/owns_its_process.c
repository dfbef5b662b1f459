// Does what only works if the program has its process to itself.
#include "whereabouts.h"
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

static void on_alarm(int signal) {}
static void in_child(void) { puts("forked"); }
__attribute__((destructor)) static void farewell(void) { puts("destructor"); }

int main(void) {
  say_where();
  sigset_t user;
  int got, children = 0;
  sigemptyset(&user);
  sigaddset(&user, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &user, NULL);
  kill(getpid(), SIGUSR1);
  sigwait(&user, &got);

  signal(SIGALRM, on_alarm);
  ualarm(1000, 1000);
  pause();
  ualarm(0, 0);

  pthread_atfork(NULL, NULL, in_child);
  fflush(stdout);
  if (fork() == 0) return 0;
  while (wait(NULL) > 0) children++;
  printf("signal %d, %d child, sse2 %d\n", got == SIGUSR1, children, !!__builtin_cpu_supports("sse2"));
}
