#include <stdio.h>
#include <whereabouts.h>

int seven(void), square(int);
int main(void) { printf("%s %ld %d %d\n", GREETING, __STDC_VERSION__, seven(), square((char)-1 > 0)); }
