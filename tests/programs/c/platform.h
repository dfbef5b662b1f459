// The freestanding library's table, on bare system calls of x86-64 Linux.
#pragma once

#include <jitport.h>

#include <asm/unistd.h>
#include <linux/mman.h>

// Returns the result, or minus an errno.
static inline long kernel(long number, long a, long b, long c, long d, long e) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}

static inline int code_of(long result) { return result < 0 ? -result : 0; }

static inline int replace(void *start, size_t len, int access) {
  return code_of(
      kernel(__NR_mmap, (long)start, len, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1));
}

static int on_reserve(void *context, size_t len, void **start) {
  long result = kernel(__NR_mmap, 0, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  *start = (void *)result;
  return code_of(result);
}

static int on_commit(void *context, void *start, size_t len) {
  return replace(start, len, PROT_READ | PROT_WRITE);
}

_Static_assert(JITPORT_ACCESS_READ == PROT_READ && JITPORT_ACCESS_WRITE == PROT_WRITE &&
                   JITPORT_ACCESS_EXECUTE == PROT_EXEC, "");

static int on_protect(void *context, void *start, size_t len, uint32_t access) {
  return code_of(kernel(__NR_mprotect, (long)start, len, access, 0, 0));
}

static int on_discard(void *context, void *start, size_t len) {
  return replace(start, len, PROT_NONE);
}

static int on_release(void *context, void *start, size_t len) {
  return code_of(kernel(__NR_munmap, (long)start, len, 0, 0, 0));
}

static int on_map_views(void *context, void *view, void *alias, size_t len, uint32_t access) {
  long file = kernel(__NR_memfd_create, (long)"views", 0, 0, 0, 0), flags = MAP_SHARED | MAP_FIXED;
  long result = file < 0 ? file : kernel(__NR_ftruncate, file, len, 0, 0, 0);
  if (result >= 0) result = kernel(__NR_mmap, (long)view, len, access, flags, file);
  if (result >= 0)
    result = kernel(__NR_mmap, (long)alias, len, PROT_READ | PROT_WRITE, flags, file);
  kernel(__NR_close, file, 0, 0, 0, 0);
  return code_of(result);
}

static uint64_t on_now(void *context) {
  enum { MONOTONIC = 1 };
  struct { long seconds, nanoseconds; } time = {0};
  kernel(__NR_clock_gettime, MONOTONIC, (long)&time, 0, 0, 0);
  return time.seconds * 1000000000 + time.nanoseconds;
}

static void on_wait(void *context, uint64_t timeout_ns) { kernel(__NR_sched_yield, 0, 0, 0, 0, 0); }

static void on_panic(void *context, const char *message) { __builtin_trap(); }

static inline jitport_platform linux_platform(void) {
  return (jitport_platform){
      .size = sizeof(jitport_platform),
      .page_size = 4096,
      .reserve = on_reserve,
      .commit = on_commit,
      .protect = on_protect,
      .discard = on_discard,
      .release = on_release,
      .map_views = on_map_views,
      .now = on_now,
      .wait = on_wait,
      .panic = on_panic,
  };
}
