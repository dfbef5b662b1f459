// Leaves work for the end of the program. With an argument, it ends by calling exit.
#include "whereabouts.h"
#include <cstdlib>

static struct Static {
  ~Static() { puts("static destructor"); }
} object;

int main(int argc, char **) {
  say_where();
  atexit([] { puts("earlier handler"); });
  atexit([] { puts("later handler"); });
  if (argc > 1)
    exit(0);
}
