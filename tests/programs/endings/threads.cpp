// Returns while threads of each kind still run its code and use its data.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <pthread.h>
#include <thread>
#include <threads.h>

static std::atomic<long> turns;

static void spin() {
  for (;;)
    try {
      throw 1;
    } catch (int one) {
      turns += one;
    }
}

int main(int argc, char **argv) {
  pthread_t posix;
  thrd_t c11;
  if (!strcmp(argv[argc - 1], "posix"))
    pthread_create(&posix, nullptr, [](void *) -> void * { return spin(), nullptr; }, nullptr);
  else if (!strcmp(argv[argc - 1], "c11"))
    thrd_create(&c11, [](void *) { return spin(), 0; }, nullptr);
  else
    std::thread(spin).detach();
  while (!turns)
    std::this_thread::yield();
  puts("running");
}
