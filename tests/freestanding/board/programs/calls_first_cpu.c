// The second CPU has the first add up numbers, over rings that hold four calls each.
#include "board.h"

static long total, mistakes[2];

static long add(long number) {
  mistakes[0] += board_cpu() != 0;
  return total += number;
}

static void count(struct ring *ring) {
  mistakes[1] += board_cpu() != 1 || board_run_beside(count, add);
  for (long number = 1; number <= 100; number++)
    mistakes[1] += board_call_first_cpu(ring, number) != number * (number + 1) / 2;
}

int main(void) {
  for (int round = 0; round < 2; round++) {
    total = 0;
    if (!board_run_beside(count, add)) {
      board_print("no second CPU\n");
      return 3;
    }
    if (total != 5050 || mistakes[0] || mistakes[1])
      return 4;
  }
  board_print("the first CPU answered the second\n");
  return 0;
}
