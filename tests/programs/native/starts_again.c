#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
  if (argc == 1) return puts(argv[0]), 0;
  return execl("/proc/self/exe", "again", NULL);
}
