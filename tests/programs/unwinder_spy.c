// Preloaded into the executor, to count its calls that make libgcc search its list of tables.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

// The executor makes these calls under a lock.
uint64_t unwinder_removals;

static void (*drop)(void *), *(*drop_info)(void *);

__attribute__((constructor)) static void find_unwinder(void) {
  drop = dlsym(RTLD_NEXT, "__deregister_frame");
  drop_info = dlsym(RTLD_NEXT, "__deregister_frame_info");
}

void __deregister_frame(void *section) {
  unwinder_removals++;
  drop(section);
}

void *__deregister_frame_info(void *section) {
  unwinder_removals++;
  return drop_info(section);
}
