#pragma once

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

// Prints the executable of this process. A controller that quietly runs code in its own process
// would otherwise pass every test.
static inline void say_where(void) {
  // `jitport run` would link a program natively that names this link by `self`.
  char link[32], path[PATH_MAX];
  snprintf(link, sizeof link, "/proc/%d/exe", (int)getpid());
  int length = (int)readlink(link, path, sizeof path);
  printf("in %.*s\n", length < 0 ? 0 : length, path);
}
