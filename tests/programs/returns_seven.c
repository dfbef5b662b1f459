#include "whereabouts.h"

int main(void) {
  say_where();
  // Without a newline, this is seen only if the process flushes its streams.
  printf("returning");
  return 7;
}
