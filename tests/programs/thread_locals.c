#include "whereabouts.h"
#include <pthread.h>

_Thread_local int counter = 40;

static void *count(void *seen) {
  counter += 2;
  *(int *)seen = counter;
  return NULL;
}

int main(void) {
  say_where();
  counter = 7;
  int seen = 0;
  pthread_t thread;
  pthread_create(&thread, NULL, count, &seen);
  pthread_join(thread, NULL);
  printf("main %d, thread %d\n", counter, seen);
  return 0;
}
