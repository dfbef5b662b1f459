// What the C library's start-up code and the dynamic linker do for a native program.

#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>

extern char **environ;
int main(int argc, char **argv, char **environment);

// merge.ld gathers these, in the order of their files and priorities.
typedef void Constructor(int argc, char **argv, char **environment);
typedef void Destructor(void);
extern Constructor *jitport_init_start[], *jitport_init_end[];
extern Destructor *jitport_fini_start[], *jitport_fini_end[];

void *__dso_handle = &__dso_handle;

static void jitport_destroy(void) {
  for (Destructor **next = jitport_fini_end; next != jitport_fini_start;) (*--next)();
}

int jitport_start(int argc, char **argv) {
  // Each argument has a mark in front, so that the linker takes none for its own.
  for (int index = 0; index < argc; index++) argv[index]++;
  program_invocation_name = argv[0];
  program_invocation_short_name = basename(argv[0]);
  atexit(jitport_destroy);
  errno = 0;
  for (Constructor **next = jitport_init_start; next != jitport_init_end; next++)
    (*next)(argc, argv, environ);
  exit(main(argc, argv, environ));
}
