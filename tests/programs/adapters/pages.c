// Calls the manual's three functions in the way that MIR calls its hooks.

#include "heaps.h"
#include "manual.c"

enum { RESERVED = 128 << 20 };

// Each write opens the pages from their start, and goes to the address that the code runs at.
static void store(char *at, const void *bytes, size_t len) {
  char *page = at - (uintptr_t)at % sysconf(_SC_PAGESIZE);
  CHECK(code_protect(page, at + len - page, true) == 0);
  memcpy(at, bytes, len);
  CHECK(code_protect(page, at + len - page, false) == 0);
}

static void exercise(void) {
  char *start = code_map(RESERVED);
  CHECK(start);
  // Some of these cross a page, and so do some of their patches.
  for (int value = 0; value < 200; value++) {
    char *entry = start + 4095 * value;
    store(entry, RETURNING(value), sizeof(function));
    CHECK(call(entry) == value);
    store(entry + 1, &(int){-value}, sizeof(int));
  }
  IN_A_CHILD(store(start + 4095, RETURNING(9), sizeof(function)), CHECK(call(start + 4095) == 9));
  for (int value = 0; value < 200; value++)
    CHECK(call(start + 4095 * value) == -value);
  CHECK(has_access(start, "r-x") && describe(heap).committed < RESERVED / 32);

  CHECK(code_unmap(start) == 0 && describe(heap).blocks == 0);
  CHECK(code_protect(start, 1, true) != 0 && !code_map((size_t)3 << 30));
}

int main(void) {
  for (size_t i = 0; i < sizeof STRATEGIES / sizeof *STRATEGIES; i++) {
    heap = new_heap(STRATEGIES[i], 0);
    exercise();
  }
}
