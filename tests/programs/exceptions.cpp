// Throws through JIT'd frames, from JIT'd code and from inside libstdc++.
#include "whereabouts.h"
#include <stdexcept>
#include <vector>

struct Guard {
  int depth;
  ~Guard() { printf("unwound %d\n", depth); }
};

static void dive(int depth) {
  Guard guard{depth};
  if (depth == 3)
    throw std::runtime_error("the bottom");
  dive(depth + 1);
}

int main() {
  say_where();
  try {
    dive(1);
  } catch (const std::exception &error) {
    printf("caught %s\n", error.what());
  }
  try {
    return std::vector<int>().at(1);
  } catch (const std::out_of_range &) {
    puts("caught out_of_range");
  }
}
