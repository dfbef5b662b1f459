// Nothing refers to this file.

#include <stdio.h>

__attribute__((constructor)) static void begin(int argc, char **argv) {
  printf("%d arguments, the last %s\n", argc, argv[argc - 1]);
}
__attribute__((destructor(200))) static void last(void) { puts("destructor 200"); }
__attribute__((destructor)) static void save(void) { fputs("saved", fopen("state", "w")); }
