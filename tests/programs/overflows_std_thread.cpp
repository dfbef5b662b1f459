#include <sys/prctl.h>
#include <thread>

int recurse(int depth) {
  volatile char frame[512] = {};
  return frame[0] ? 0 : recurse(depth + 1) + frame[0];
}

int main() {
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  std::thread(recurse, 0).join();
}
