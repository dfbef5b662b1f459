// Faults in the way that its first argument names. A second argument says on which thread.
#include "whereabouts.h"
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

int *volatile nowhere = (int *)8;
void (*volatile wild)(void) = (void (*)(void))0x1230;

void store(void) { *nowhere = 1; }
void give_up(void) { abort(); }
void trap(void) { __builtin_trap(); }
void call_wildly(void) { wild(); }
void leave(void) { exit(3); }
int recurse(int depth) { return nowhere ? recurse(depth + 1) + 1 : 0; }
void overflow(void) { recurse(0); }

void spin(void) {
  while (nowhere) { /* spins */ }
}

void hoard(void) {
  // Bounded, in case the limit fails.
  for (int mib = 0; mib < 1024; mib++)
    memset(malloc(1 << 20), 1, 1 << 20);
  spin();
}

// malloc notices, and aborts while it holds its lock.
void corrupt_heap(void) {
  char *volatile block = malloc(100000);
  memset(block, 0xff, 100064);
  for (;;)
    block = malloc(100000);
}

// The same, with no harm to what other threads have allocated.
void free_twice(void) {
  void *volatile block = malloc(100000);
  free(block);
  free(block);
}

static sigjmp_buf recovery;
static void recover(int signal) { siglongjmp(recovery, 1); }

void survive(void) {
  struct sigaction previous;
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover}, &previous);
  if (sigsetjmp(recovery, 1) == 0)
    store();
  sigaction(SIGSEGV, &previous, NULL);
  puts("recovered");
}

void survive_once(void) {
  survive();
  store();
}

static struct sigaction executors;
static void pass_on(int signal, siginfo_t *info, void *context) {
  puts("passing it on");
  executors.sa_sigaction(signal, info, context);
}

void chain(void) {
  struct sigaction ours = {.sa_sigaction = pass_on, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &ours, &executors);
  store();
}

#define WAY(function) {#function, function}
static const struct {
  const char *name;
  void (*function)(void);
} WAYS[] = {WAY(store),    WAY(give_up), WAY(trap),         WAY(call_wildly),
            WAY(leave),    WAY(spin),    WAY(hoard),        WAY(corrupt_heap),
            WAY(overflow), WAY(survive), WAY(survive_once), WAY(chain),
            WAY(free_twice)};

void *choose(void *name) {
  for (size_t i = 0; i < sizeof WAYS / sizeof *WAYS; i++)
    if (strcmp(name, WAYS[i].name) == 0)
      WAYS[i].function();
  return NULL;
}

int main(int argc, char **argv) {
  say_where();
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  pthread_t thread;
  if (argc == 1)
    choose(argv[0]);
  else if (pthread_create(&thread, NULL, choose, argv[0]) == 0)
    pthread_join(thread, NULL);
  return 0;
}
