// A library that calls its program from a thread, and from its destructor.
#include <pthread.h>
#include <unistd.h>

static void (*tick)(void), (*farewell)(void);

static void *run(void *unused) {
  for (;; usleep(100))
    tick();
}

void start(void (*on_tick)(void), void (*on_farewell)(void)) {
  pthread_t thread;
  tick = on_tick, farewell = on_farewell;
  pthread_create(&thread, NULL, run, NULL);
}

__attribute__((destructor)) static void end(void) { farewell(); }
