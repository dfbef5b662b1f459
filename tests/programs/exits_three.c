#include "whereabouts.h"
#include <stdlib.h>

int main(void) {
  say_where();
  printf("exiting");
  exit(3);
}
