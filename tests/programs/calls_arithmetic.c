#include "whereabouts.h"

int square(int n);
double blend(int a, double x, int b, double y);

int main(void) {
  say_where();
  printf("%d %d %.2f\n", square(3), square(4), blend(2, 0.5, 3, 0.25));
  return 0;
}
