// Ends a std::thread with pthread_exit, which must still destroy what its function has captured.
#include <cstdio>
#include <memory>
#include <pthread.h>
#include <thread>

struct Loud {
  ~Loud() { puts("destroyed"); }
};

int main() {
  std::thread([captured = std::make_unique<Loud>()] { pthread_exit(nullptr); }).join();
  puts("joined");
}
