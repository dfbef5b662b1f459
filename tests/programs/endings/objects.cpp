// Static and thread-local objects among exit handlers. With the argument "exit" it calls that.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>

struct Loud {
  const char *name;
  ~Loud() { std::cout << name << " ends\n"; }
};

static Loud early{"early"};
static int registered = atexit([] { std::cout << "the constructor's handler\n"; });
static std::ofstream static_file("static.txt");
thread_local std::ofstream local_file("local.txt");
thread_local Loud local{"thread-local"};

int main(int argc, char **argv, char **envp) {
  std::ios::sync_with_stdio(false);
  std::cout << local.name << ", environment " << (*envp != nullptr) << '\n';
  static_file << "static\n";
  local_file << "local\n";
  atexit([] { std::cout << "main's handler\n"; });
  static Loud late{"late"};
  if (argc && !strcmp(argv[argc - 1], "exit"))
    exit(0);
}
