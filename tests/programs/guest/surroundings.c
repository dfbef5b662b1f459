// Prints what it finds of its process, in the respect that $WAY names.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static void numbers(void) {
  for (int count = 0; count < 6; count++)
    printf("%d ", open("/dev/null", O_RDONLY));
}

static void dispositions(void) {
  sigset_t mask, pending;
  sigprocmask(SIG_BLOCK, NULL, &mask);
  sigpending(&pending);
  const int signals[] = {SIGINT, SIGTERM, SIGUSR1, SIGPIPE, SIGCHLD};
  for (int index = 0; index < 5; index++)
    printf("%d%d%d ", sigismember(&mask, signals[index]), sigismember(&pending, signals[index]),
           signal(signals[index], SIG_DFL) == SIG_IGN);
}

static void pipeline(void) {
  printf("%d", system("timeout 60 sh -c 'while :; do echo; done 2>/dev/null | true'"));
}

static void broken_pipe(void) {
  int ends[2];
  pipe(ends);
  close(ends[0]);
  write(ends[1], "x", 1);
}

static void do_nothing(int signal) {}

// Any other thread that took one of these would die of it, or leave this one waiting.
static void takes_its_signals(void) {
  sigset_t user;
  int got, taken = 0;
  sigemptyset(&user);
  sigaddset(&user, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &user, NULL);
  for (int round = 0; round < 20; round++) {
    kill(getpid(), SIGUSR1);
    usleep(500);
    taken += sigwait(&user, &got) == 0;
  }
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL);
  ualarm(1000, 1000);
  pause();
  ualarm(0, 0);
  printf("%d", taken);
}

static sigjmp_buf recovery;

static void roomy_handler(int signal) {
  volatile char frame[3 << 20];
  for (size_t index = sizeof frame; index--;)
    frame[index] = 1;
  siglongjmp(recovery, 1);
}

static void *fault_and_recover(void *unused) {
  enum { LEN = 1 << 20 };
  char *volatile neighbour = memset(malloc(LEN), 'n', LEN);
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = roomy_handler, .sa_flags = SA_ONSTACK}, NULL);
  if (!sigsetjmp(recovery, 1))
    *(volatile int *)8 = 1;
  int whole = 0;
  for (int index = 0; index < LEN; index++)
    whole += neighbour[index] == 'n';
  printf("%d", whole);
  return NULL;
}

static void large_handler(void) { fault_and_recover(NULL); }

static void large_handler_on_thread(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, fault_and_recover, NULL);
  pthread_join(thread, NULL);
}

static void daemon_child(void) {
  if (fork() == 0) {
    close(1);
    close(2);
    sleep(600);
    _exit(0);
  }
}

static void crash(void) { *(volatile int *)8 = 1; }

#define WAY(function) {#function, function}
static const struct {
  const char *name;
  void (*function)(void);
} WAYS[] = {WAY(numbers),      WAY(dispositions),      WAY(pipeline),
            WAY(broken_pipe),  WAY(takes_its_signals), WAY(crash),
            WAY(daemon_child), WAY(large_handler),     WAY(large_handler_on_thread)};

int main(void) {
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  for (size_t index = 0; index < sizeof WAYS / sizeof *WAYS; index++)
    if (strcmp(getenv("WAY"), WAYS[index].name) == 0)
      return WAYS[index].function(), 7;
  return 1;
}
