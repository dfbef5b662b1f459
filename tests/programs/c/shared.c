// The heap that a process shares.
#include "check.h"

enum { THREADS = 8 };
static pthread_barrier_t start;

static void *first_use(void *unused) {
  const jitport_heap *heap;
  const void *entry;
  pthread_barrier_wait(&start);
  OK(jitport_heap_shared(&heap));
  OK(jitport_heap_publish(heap, RETURNING(7), sizeof(function), &entry));
  CHECK(call(entry) == 7);
  return (void *)heap;
}

int main(void) {
  pthread_t threads[THREADS];
  void *theirs[THREADS];
  pthread_barrier_init(&start, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, first_use, NULL) == 0);
  for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], &theirs[i]) == 0);

  const jitport_heap *heap;
  OK(jitport_heap_shared(&heap));
  for (int i = 0; i < THREADS; i++) CHECK(theirs[i] == heap);
  FAILS(INVALID, "cannot be freed", jitport_heap_free((jitport_heap *)heap));
  jitport_heap_info *info = SIZED(jitport_heap_info);
  OK(jitport_heap_describe(heap, info));
  CHECK(info->blocks == THREADS);
  FAILS(INVALID, "heap", jitport_heap_shared(NULL));
}
