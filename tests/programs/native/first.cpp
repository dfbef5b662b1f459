#include <cstdio>

int table[3];
static struct Fill {
  Fill() { std::puts("first.cpp"), table[1] = 42; }
  ~Fill() { std::puts("~first.cpp"); }
} fill;
[[gnu::constructor(300)]] static void late() { std::puts("priority 300"); }
