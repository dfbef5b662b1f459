// Makes the first call to a function from many threads at once.
#include "whereabouts.h"
#include <pthread.h>

enum { THREADS = 8 };

int square(int n);

static pthread_barrier_t start;

static void *square_in_place(void *number) {
  pthread_barrier_wait(&start);
  *(int *)number = square(*(int *)number);
  return NULL;
}

int main(void) {
  say_where();
  pthread_t threads[THREADS];
  int numbers[THREADS];
  pthread_barrier_init(&start, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) {
    numbers[i] = i + 1;
    pthread_create(&threads[i], NULL, square_in_place, &numbers[i]);
  }
  for (int i = 0; i < THREADS; i++) {
    pthread_join(threads[i], NULL);
    printf("%d;", numbers[i]);
  }
  return 0;
}
