// Returns while the library that its argument names still holds two of its functions.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_int ticks;
static void tick(void) { ticks++; }

static void farewell(void) {
  for (int seen = ticks; ticks == seen;) {
  }
  puts("farewell");
}

int main(int argc, char **argv) {
  void (*start)(void (*)(void), void (*)(void)) = dlsym(dlopen(argv[argc - 1], RTLD_NOW), "start");
  start(tick, farewell);
}
