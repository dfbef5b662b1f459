// Copies its input to its output, in capitals.
#include "whereabouts.h"
#include <ctype.h>

int main(void) {
  say_where();
  for (int c; (c = getchar()) != EOF;)
    putchar(toupper(c));
  return 0;
}
