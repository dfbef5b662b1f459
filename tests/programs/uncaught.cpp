#include "whereabouts.h"
#include <stdexcept>
#include <sys/prctl.h>

void complain(int) { throw std::runtime_error("nobody catches this"); }

int main() {
  say_where();
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  complain(1);
}
