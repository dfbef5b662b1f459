#include <stdio.h>

static int value;

__attribute__((constructor)) static void load(void) {
  puts("plugin loaded");
  value = 42;
}

int answer(void) { return value; }
