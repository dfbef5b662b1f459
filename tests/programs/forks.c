// The child returns from main. With an argument, it first calls a function that may be lazy.
#include "whereabouts.h"
#include <sys/prctl.h>
#include <sys/wait.h>

int square(int n);

int main(int argc, char **argv) {
  say_where();
  fflush(stdout);
  prctl(PR_SET_DUMPABLE, 0); // Leave no core file.
  if (fork() == 0) {
    printf("child;");
    return argc ? square(3) : 5;
  }
  int status;
  wait(&status);
  printf("child gave %d, parent has %d\n", WIFEXITED(status) ? WEXITSTATUS(status) : -1, square(4));
  return 0;
}
