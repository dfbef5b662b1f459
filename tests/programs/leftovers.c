// Leaves things with the C library as JIT'd code would, through the executor's interposers.
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

// The controller fills this in. `code` is a JIT'd function.
struct {
  void *code;
  int (*cxa_atexit)(void (*)(void *), void *, void *);
  int (*at_quick_exit)(void *);
  int (*atfork)(void *, void *, void *);
  int (*key_create)(pthread_key_t *, void *);
  int (*create)(pthread_t *, void *, void *(*)(void *), void *);
} table;

static int handlers_run;
static void count(void *code) { handlers_run += ((int (*)(void))code)(); }

// Returns how many handlers have run, or -1 if something could not be registered.
int leave_things(void) {
  pthread_key_t key;
  if (table.cxa_atexit(count, table.code, 0) || table.at_quick_exit(table.code) ||
      table.atfork(table.code, 0, 0) || table.key_create(&key, table.code))
    return -1;
  return handlers_run;
}

static pthread_t thread;
static atomic_bool may_end;

static void *wait_and_call(void *code) {
  while (!may_end)
    usleep(1000);
  return (void *)(long)((int (*)(void))code)();
}

int start_thread(void) { return table.create(&thread, 0, wait_and_call, table.code); }

int end_thread(void) {
  void *result;
  may_end = 1;
  pthread_join(thread, &result);
  return (long)result;
}
