// Functions for the wire tests to call, loaded into the executor as a shared library.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

// What a wrapper function returns. With size 0, a non-null `heap` is an out-of-band error.
typedef struct {
  union {
    char *heap;
    char small[8];
  };
  size_t size;
} Buffer;

#define WRAPPER(name) Buffer name(const char *args, size_t size)

static const Buffer NOTHING = {0};

WRAPPER(echo) {
  Buffer result = {.size = size};
  char *bytes = size > sizeof result.small ? (result.heap = malloc(size)) : result.small;
  memcpy(bytes, args, size);
  return result;
}

WRAPPER(fail_out_of_band) { return (Buffer){.heap = strndup(args, size)}; }

// Allocation actions. Each prints its arguments, so that standard output records their order.

WRAPPER(note) {
  printf("%.*s;", (int)size, args);
  return (Buffer){.small = {0}, .size = 1};
}

WRAPPER(note_and_fail) {
  note(args, size);
  uint64_t length = size;
  Buffer error = {.heap = malloc(9 + size), .size = 9 + size};
  error.heap[0] = 1;
  memcpy(error.heap + 1, &length, 8);
  memcpy(error.heap + 9, args, size);
  return error;
}

// Prints the string at the address that it is given.
WRAPPER(note_string_at) {
  const char *text;
  memcpy(&text, args, sizeof text);
  return note(text, strlen(text));
}

// Calls that wait for another call.

static atomic_bool flag;

WRAPPER(raise_flag) {
  flag = 1;
  return NOTHING;
}

WRAPPER(spin_until_flag) {
  while (!flag) {
  }
  return echo(args, size);
}

WRAPPER(sleep_until_flag) {
  while (!flag)
    usleep(1000);
  return echo(args, size);
}

// Calls to the controller. The arguments are a Route and then the bytes to pass on.

typedef struct {
  Buffer (*dispatch)(void *context, const void *tag, const char *args, size_t size);
  void *context;
  const void *tag;
} Route;

WRAPPER(relay) {
  Route route;
  memcpy(&route, args, sizeof route);
  return route.dispatch(route.context, route.tag, args + sizeof route, size - sizeof route);
}

typedef struct {
  const char *args;
  size_t size;
  Buffer result;
} Errand;

static void *run_errand(void *pointer) {
  Errand *errand = pointer;
  errand->result = relay(errand->args, errand->size);
  return NULL;
}

WRAPPER(relay_from_new_thread) {
  Errand errand = {args, size, NOTHING};
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_errand, &errand))
    abort();
  pthread_join(thread, NULL);
  return errand.result;
}

WRAPPER(relay_twice_and_report) {
  for (int i = 0; i < 2; i++) {
    Buffer result = relay(args, size);
    int failed = result.size == 0 && result.heap && *result.heap;
    printf("%s;", failed ? "failed" : "answered");
    if (failed)
      free(result.heap);
  }
  return NOTHING;
}

// Things that a program may do to the process around it.

static void tick(int signal) {}

// Interrupts system calls every millisecond, until it is called again.
WRAPPER(toggle_interrupts) {
  static int on;
  on = !on;
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL); // No SA_RESTART.
  struct timeval period = {.tv_usec = on ? 1000 : 0};
  setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
  return NOTHING;
}

enum { PAGE = 4096 };

static char *map(size_t size, int protection) {
  char *pages = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED)
    abort();
  return pages;
}

// Takes 4 GiB of address space and every gap above it, so the next mmap is far from all before.
WRAPPER(crowd_address_space) {
  uintptr_t wall = (uintptr_t)map(4ul << 30, PROT_NONE);
  while ((uintptr_t)map(PAGE, PROT_NONE) > wall) {
  }
  return NOTHING;
}

// Copies its arguments to the very end of readable memory, and returns their address.
WRAPPER(place_before_guard) {
  char *guard = map(2 * PAGE, PROT_READ | PROT_WRITE) + PAGE;
  mprotect(guard, PAGE, PROT_NONE);
  char *copy = memcpy(guard - size, args, size);
  return echo((const char *)&copy, sizeof copy);
}

// Plain functions, for run_as_*.

int negate(int n) { return -n; }

int list_arguments(int argc, char **argv) {
  for (char **argument = argv; *argument; argument++) {
    printf("[%s]", *argument);
    **argument = 0; // A program may write to its arguments.
  }
  return -argc;
}
