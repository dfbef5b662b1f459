// Does what the MMU must stop. -DTRESPASS names the function to run.
#include "board.h"

enum { RET = 0xd65f03c0 };

unsigned variable = RET;
const unsigned constant = RET;

static void store(const volatile void *place) { *(volatile unsigned *)place = RET; }
static void run(const volatile void *place) { ((void (*volatile)(void))place)(); }

void write_own_code(void) { store(write_own_code); }
void write_board_code(void) { store(board_cpu); }
void write_constant(void) { store(&constant); }
void run_variable(void) { run(&variable); }
void run_constant(void) { run(&constant); }

void run_stack(void) {
  volatile unsigned local = RET;
  run(&local);
}

void overflow_stack(void) {
  volatile char frame[256];
  frame[0] = 1;
  if (variable)
    overflow_stack();
  frame[1] = frame[0];
}

static void job(struct ring *ring) { write_own_code(); }
static long answer(long question) { return question; }
void write_code_from_second_cpu(void) { board_run_beside(job, answer); }

int main(void) {
  TRESPASS();
  return 0;
}
