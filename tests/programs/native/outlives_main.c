#include <pthread.h>
#include <stdio.h>

static pthread_t first;
static void *finish(void *unused) { return pthread_join(first, NULL), puts("after main"), NULL; }

int main(void) {
  pthread_t second;
  first = pthread_self();
  pthread_create(&second, NULL, finish, NULL);
  pthread_exit(NULL);
}
