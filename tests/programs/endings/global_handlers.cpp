// Leaves C++'s global handlers pointing at its own code.
#include <cstdlib>
#include <exception>
#include <new>

int main() {
  std::set_terminate([] { abort(); });
  std::set_new_handler([] { abort(); });
}
