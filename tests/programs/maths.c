// Calls libm, which a Rust program does not link.
#include "whereabouts.h"
#include <math.h>

volatile double three = 3;

int main(void) {
  say_where();
  printf("%.4f %.4f %.4f\n", cos(three), pow(three, 2.5), tgamma(three + 2));
  return 0;
}
