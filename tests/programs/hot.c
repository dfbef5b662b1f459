#include "whereabouts.h"
#include <time.h>

void hot_loop(void) {
  for (volatile int i = 0; i < 1000000; i++) {
  }
}

int main(void) {
  say_where();
  for (clock_t start = clock(); clock() - start < CLOCKS_PER_SEC / 4;)
    hot_loop();
  return 0;
}
