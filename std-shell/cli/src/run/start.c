// Makes a JIT'd program start and end as a compiled one does.

#include <stdlib.h>

extern char **environ;
int main(int argc, char **argv, char **environment);

// The ORC runtime's exit handlers run when a library closes, which exit skips. These go to libc.

struct Handler {
  void (*function)(void *);
  void *argument;
};

static void run_handler(int status, void *pointer) {
  struct Handler *handler = pointer;
  handler->function(handler->argument);
}

int __cxa_atexit(void (*function)(void *), void *argument, void *library) {
  struct Handler *handler = malloc(sizeof *handler);
  if (!handler) return -1;
  *handler = (struct Handler){function, argument};
  return on_exit(run_handler, handler);
}

int atexit(void (*function)(void)) { return __cxa_atexit((void (*)(void *))function, 0, 0); }

// std::call_once passes its function through thread-local variables of libstdc++, which JIT'd code
// cannot reach. These take their place.

_Thread_local void *once_callable __asm__("_ZSt15__once_callable");
_Thread_local void (*once_call)(void) __asm__("_ZSt11__once_call");

void __once_proxy(void) { once_call(); }

int jitport_start(int argc, char **argv) {
  // Each argument has a mark in front, so that the linker takes none for its own.
  for (int index = 0; index < argc; index++) argv[index]++;
  exit(main(argc, argv, environ));
}
