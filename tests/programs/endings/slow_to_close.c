// A library whose destructor takes longer than an executor waits for JIT'd code.
#include <stdio.h>
#include <unistd.h>

__attribute__((destructor)) static void save(void) {
  sleep(5);
  puts("saved");
}
