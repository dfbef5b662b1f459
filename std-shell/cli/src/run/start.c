// Makes a JIT'd program start and end as a compiled one does.

extern char **environ;
extern void *__dso_handle;

int main(int argc, char **argv, char **environment);
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);
int __orc_rt_jit_dlclose(void *library);
int on_exit(void (*handler)(int, void *), void *argument);
void (*signal(int number, void (*handler)(int)))(int);
_Noreturn void exit(int status);

enum { SIGPIPE = 13 };

// The ORC runtime's own atexit files handlers under a library that is never closed.
int atexit(void (*handler)(void)) {
  return __cxa_atexit((void (*)(void *))handler, 0, &__dso_handle);
}

// The runtime runs destructors and handlers when the program's library closes, which exit skips.
static void close_program(int status, void *library) {
  (void)status;
  __orc_rt_jit_dlclose(library);
}

__attribute__((constructor(101))) static void prepare(void) {
  on_exit(close_program, &__dso_handle);
  signal(SIGPIPE, 0);
}

int jitport_start(int argc, char **argv) {
  // Each argument has a mark in front, so that the linker takes none for its own.
  for (int index = 0; index < argc; index++) argv[index]++;
  exit(main(argc, argv, environ));
}
