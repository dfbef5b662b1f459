// Thread-local variables that are private to their file, and those behind std::call_once.
#include "whereabouts.h"
#include <future>
#include <mutex>
#include <string>

static thread_local int first = 1, second = 2;

struct Loud {
  std::string name;
  ~Loud() { printf("%s ends\n", name.c_str()); }
};

int main(int argc, char **) {
  say_where();
  thread_local Loud loud{"main"};
  first += argc, second += argc;
  static std::once_flag once;
  auto sum = [] {
    std::call_once(once, [] { puts("once"); });
    return first + second;
  };
  int other = std::async(std::launch::async, sum).get();
  printf("%d %d\n", other, sum());
}
