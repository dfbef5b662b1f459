// Dies in the way that its last argument names.
#include "whereabouts.h"
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

int *volatile nowhere;

int main(int argc, char **argv) {
  say_where();
  fflush(stdout);
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  const char *how = argv[argc - 1];
  if (strcmp(how, "null") == 0)
    *nowhere = 1;
  if (strcmp(how, "abort") == 0)
    abort();
  return 0;
}
