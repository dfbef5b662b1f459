// Greets each argument, and returns 40 more than their number. It uses every kind of segment.
#include "board.h"

int status = 40;
int greeted[4096];
double step = 0.5;

int main(int argc, char **argv) {
  for (int i = 0; i < argc; i++) {
    board_print("hello, ");
    board_print(argv[i]);
    board_print("\n");
    greeted[4095] += step * 2;
  }
  return status + greeted[4095];
}
