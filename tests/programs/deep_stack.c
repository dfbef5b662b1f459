// Uses 6 MiB of stack: less than a main thread has, and more than a Rust thread does.
#include "whereabouts.h"

enum { FRAME = 1024, FRAMES = 6 * 1024 };

static int descend(int frames) {
  volatile char frame[FRAME];
  frame[0] = 1;
  int below = frames > 1 ? descend(frames - 1) : 0;
  return below + frame[0];
}

int main(void) {
  say_where();
  printf("%d KiB\n", descend(FRAMES));
  return 0;
}
