// More functions for the wire tests to call, loaded into the executor as a shared library.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <pthread.h>
#include <stdexcept>
#include <sys/mman.h>
#include <unistd.h>

extern "C" {

int print_with_printf() { return printf("x"); }

int print_with_cout() { return bool(std::cout << "y"); }

int read_stdin() { return getchar(); }

int write_to_broken_pipe() {
  int ends[2];
  if (pipe(ends))
    abort();
  close(ends[0]);
  return write(ends[1], "x", 1) == -1 && errno == EPIPE;
}

int linger_at_exit() {
  return atexit([] {
    for (;;)
      pause();
  });
}

// Starts threads that end in each way that a thread can, and returns the sum of their results.
int start_threads(decltype(&pthread_create) create) {
  void *(*const starts[])(void *) = {
      [](void *value) { return value; },
      [](void *value) -> void * { pthread_exit(value); },
      [](void *) -> void * {
        for (;;)
          pause();
      },
  };
  long sum = 0;
  for (int i = 0; i < 300; i++) {
    pthread_t thread;
    void *result;
    if (create(&thread, nullptr, starts[i % 3], (void *)5))
      abort();
    if (i % 3 == 2)
      pthread_cancel(thread);
    pthread_join(thread, &result);
    sum += result == PTHREAD_CANCELED ? 1 : (long)result;
  }
  return sum;
}

// Where the controller writes the argument of the two functions below.
void *argument;

int start_threads_with_argument() { return start_threads((decltype(&pthread_create))argument); }

// Calls `argument` with a function that throws.
int catch_through_argument() {
  try {
    ((void (*)(void (*)()))argument)([] { throw 42; });
  } catch (int thrown) {
    return thrown;
  }
  return 0;
}

// The controller writes this too.
struct Call {
  void (*function)(void *), *argument;
} pending_call;

int make_pending_call() {
  pending_call.function(pending_call.argument);
  return 0;
}

enum { PAGE = 4096, MOST_MAPPINGS = 1 << 21 };
static char *stripes;

// Leaves room for 100 more mappings. Returns 0 if the limit is out of reach.
int use_up_mappings() {
  stripes = (char *)mmap(nullptr, size_t{MOST_MAPPINGS} * PAGE, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  for (size_t page = 1; page < MOST_MAPPINGS; page += 2)
    if (mprotect(stripes + page * PAGE, PAGE, PROT_READ))
      return munmap(stripes, 100 * PAGE) == 0;
  return 0;
}

int give_mappings_back() { return munmap(stripes + 100 * PAGE, size_t{MOST_MAPPINGS - 100} * PAGE); }
}
