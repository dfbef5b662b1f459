#include "whereabouts.h"

int square(int n);
double blend(int a, double x, int b, double y);
void unlinkable(void);

int main(void) {
  say_where();
  double blended = blend(2, 0.5, 3, 0.25);
  if (blended < 0)
    unlinkable();
  printf("%.2f %d\n", blended, square(square(3)));
  return 0;
}
