// Calls sljit's hooks in the ways that sljit and PCRE2 do, since neither is a dependency.

#include "heaps.h"

#ifdef OWN_HEAP
static const jitport_heap *own_heap;
#define JITPORT_SLJIT_HEAP own_heap
#endif

#include <jitport_sljit.h>

#include <stddef.h>

typedef struct {
  char *written, *run;
} code;

// More is asked for than is used, and only the end of writing is announced, by running addresses.
static code generate(int value, size_t room) {
  char *written = SLJIT_MALLOC_EXEC(room, NULL);
  CHECK(written);
  char *run = written + SLJIT_EXEC_OFFSET(written);
  memset(written, 0xcc, room);
  memcpy(written, RETURNING(value), sizeof(function));
  SLJIT_UPDATE_WX_FLAGS(run, run + sizeof(function), 1);
  return (code){written, run};
}

// Constants and jumps are announced by written addresses, and read-only buffers by running ones.
static void change(code code, const char *announced, int value) {
  const char *from = announced + offsetof(function, value);
  SLJIT_UPDATE_WX_FLAGS(from, from + sizeof value, 0);
  memcpy(code.written + offsetof(function, value), &value, sizeof value);
  SLJIT_UPDATE_WX_FLAGS(from, from + sizeof value, 1);
}

static void *churn(void *unused) {
  for (int value = 0; value < 500; value++) {
    code code = generate(value, 16 + 7 * value);
    change(code, code.written, -value);
    CHECK(call(code.run) == -value);
    SLJIT_FREE_EXEC(code.run, NULL);
  }
  return NULL;
}

static void exercise(const jitport_heap *heap) {
  // PCRE2 first tries whether it can allocate, and frees that without ending the write.
  char *trial = SLJIT_MALLOC_EXEC(32, NULL);
  CHECK(trial && describe(heap).blocks == 1);
  SLJIT_FREE_EXEC(trial + SLJIT_EXEC_OFFSET(trial), NULL);

  code small = generate(1, 100), large = generate(2, 3 << 20);
  CHECK(call(small.run) == 1 && call(large.run) == 2 && has_access(small.run, "r-x"));
  change(small, small.written, 3), change(large, large.run, 4);
  IN_A_CHILD(change(small, small.written, 5), CHECK(call(small.run) == 5));
  CHECK(call(small.run) == 3 && call(large.run) == 4);

  pthread_t other;
  CHECK(pthread_create(&other, NULL, churn, NULL) == 0);
  churn(NULL);
  CHECK(pthread_join(other, NULL) == 0);

  // Code may also be generated into a buffer of the program's own.
  function own = *RETURNING(6);
  change((code){(char *)&own, (char *)&own}, (char *)&own, 7);
  CHECK(own.value == 7);

  CHECK(!SLJIT_MALLOC_EXEC((size_t)3 << 30, NULL));
  SLJIT_FREE_EXEC(small.run, NULL), SLJIT_FREE_EXEC(large.run, NULL);
  CHECK(describe(heap).blocks == 0);
}

int main(void) {
#ifdef OWN_HEAP
  for (size_t i = 0; i < sizeof STRATEGIES / sizeof *STRATEGIES; i++)
    exercise(own_heap = new_heap(STRATEGIES[i], 0));
  own_heap = new_heap(0, 1 << 20);
  CHECK(!SLJIT_MALLOC_EXEC(2 << 20, NULL) && last_error_has("budget"));
  CHECK(describe(own_heap).blocks == 0);
#else
  exercise(shared_heap());
#endif
}
