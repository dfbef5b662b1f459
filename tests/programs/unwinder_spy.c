// Preloaded into the executor, to count and time its calls of the system's unwinder.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <time.h>

// The executor makes these calls under a lock.
struct {
  uint64_t registered, deregistered, nanoseconds_deregistering;
} unwinder_totals;

static void (*add)(void *), (*drop)(void *);

__attribute__((constructor)) static void find_unwinder(void) {
  add = dlsym(RTLD_NEXT, "__register_frame");
  drop = dlsym(RTLD_NEXT, "__deregister_frame");
}

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

void __register_frame(void *section) {
  unwinder_totals.registered++;
  add(section);
}

void __deregister_frame(void *section) {
  uint64_t start = now();
  drop(section);
  unwinder_totals.nanoseconds_deregistering += now() - start;
  unwinder_totals.deregistered++;
}
