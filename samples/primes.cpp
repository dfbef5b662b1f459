// Prints the primes below its argument, or below 30.
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char **argv) try {
  std::vector<bool> composite(argc > 1 ? std::stoul(argv[1]) : 30);
  for (size_t n = 2; n < composite.size(); n++) {
    if (composite[n]) continue;
    std::cout << n << ' ';
    for (size_t multiple = n * n; multiple < composite.size(); multiple += n) composite[multiple] = true;
  }
  std::cout << '\n';
} catch (const std::exception &) {
  std::cerr << "usage: " << argv[0] << " [LIMIT]\n";
  return 2;
}
