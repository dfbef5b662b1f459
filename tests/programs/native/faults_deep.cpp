#include <cstdlib>
#include <cstring>
#include <thread>

[[gnu::noinline]] int innermost(volatile int *place) {
  return *place;
}
[[gnu::noinline]] static int middle(volatile int *place) {
  return innermost(place) + 1;
}
static volatile int *volatile nowhere;
static volatile bool goes_on = true;
[[gnu::noinline]] void spin() {
  for (volatile int turns = 0; goes_on && turns < 300000000; turns = turns + 1) {}
}

static int early = std::getenv("EARLY") ? middle(nowhere) : 0;

int main(int argc, char **argv) {
  if (!std::strcmp(argv[1], "thread")) std::thread([] { early = middle(nowhere); }).join();
  if (!std::strcmp(argv[1], "spin")) return spin(), 0;
  while (!std::strcmp(argv[1], "forever")) spin();
  return middle(nowhere) + early;
}
