// Uses each kind of section: code, constants, data, and more than a page of zeros.
#include "whereabouts.h"

const int primes[] = {2, 3, 5, 7, 11};
int total = 14;
int zeros[100000];

int main(void) {
  say_where();
  for (size_t i = 0; i < sizeof primes / sizeof *primes; i++)
    total += primes[i];
  for (size_t i = 0; i < sizeof zeros / sizeof *zeros; i++)
    total += zeros[i]++;
  printf("total %d\n", total);
  return 0;
}
