// What the board exports.
#pragma once
#include <stdbool.h>

void board_print(const char *text);

// The number of the CPU that asks: 0 or 1.
int board_cpu(void);

struct ring;

// Runs `job` on the second CPU, and gives its calls to `answer` on the first until it has returned.
// Fails if the second CPU is busy or absent.
bool board_run_beside(void (*job)(struct ring *), long (*answer)(long));

// For a job: what `answer` makes of `question`.
long board_call_first_cpu(struct ring *ring, long question);
