#pragma once

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

// Prints the executable of this process. A controller that quietly runs code in its own process
// would otherwise pass every test.
static inline void say_where(void) {
  char path[PATH_MAX];
  int length = (int)readlink("/proc/self/exe", path, sizeof path);
  printf("in %.*s\n", length < 0 ? 0 : length, path);
}
