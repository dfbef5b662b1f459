#include <cstdio>

extern int table[3];
static int copied = (std::puts("second.cpp"), table[1]);
[[gnu::constructor(200)]] static void early() { std::puts("priority 200"); }
int main() { return copied; }
