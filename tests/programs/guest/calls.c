// Functions for a controller to call, loaded into the executor as a shared library.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long long cpu_nanos(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

// All of these share one CPU, however many the host has.
int work_for_60_ms(void) {
  cpu_set_t allowed, one;
  int cpu = 0;
  sched_getaffinity(getpid(), sizeof allowed, &allowed);
  while (!CPU_ISSET(cpu, &allowed))
    cpu++;
  CPU_ZERO(&one);
  CPU_SET(cpu, &one);
  sched_setaffinity(0, sizeof one, &one);
  for (long long end = cpu_nanos() + 60000000; cpu_nanos() < end;) {
  }
  return 60;
}

int work_for_ever(void) {
  for (;;)
    work_for_60_ms();
}

int sleep_for_ever(void) {
  for (;;)
    pause();
}

int yield_for_ever(void) {
  for (;;)
    sched_yield();
}

// Long enough for another worker to take over the reading.
int nap(void) { return usleep(20000); }

int close_everything(void) {
  nap();
  return (int)syscall(SYS_close_range, 3, ~0u, 0);
}

int close_stdin(void) { return close(0); }

int crash(void) { return *(volatile int *)8; }

static sigset_t user(void) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGUSR1);
  return set;
}

int block_user_signal(void) {
  sigset_t set = user();
  return pthread_sigmask(SIG_BLOCK, &set, NULL);
}

int await_user_signal(void) {
  sigset_t set = user();
  return sigwaitinfo(&set, NULL);
}
