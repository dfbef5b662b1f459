#include <stdint.h>

static _Alignas(1 << 16) char page[4] = "abc";
char *volatile place = page;
int main(void) { return (uintptr_t)place % (1 << 16) ? 1 : place[1]; }
