// Built as part of a position-independent executable, this addresses the libraries' data directly.
#include "whereabouts.h"
#include <iostream>

int main() {
  say_where();
  fputs("from libc\n", stdout);
  std::cout << "from libstdc++\n";
}
