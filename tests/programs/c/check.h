// What the C library's tests share. A wrong result ends one with a message and status 1.
#pragma once

#include <jitport.h>

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef CHECK
#define CHECK(condition)                                                                           \
  ((condition) ? (void)0                                                                           \
               : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#endif

// The call returns JITPORT_ERROR_<name>, with a message that has `text` in it.
#define FAILS(name, text, call) expect(JITPORT_ERROR_##name, text, call, __FILE__, __LINE__)
#define OK(call) expect(JITPORT_OK, NULL, call, __FILE__, __LINE__)

// The address of a struct that starts with its size.
#define SIZED(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

static inline void expect(jitport_status wanted, const char *text, jitport_status got,
                          const char *file, int line) {
  const jitport_error *error = jitport_last_error();
  if (got != wanted || (text && (error->status != got || !strstr(error->message, text)))) {
    fprintf(stderr, "%s:%d: status %d; the last error is \"%s\"\n", file, line, got,
            error->message);
    exit(1);
  }
}

// x86-64 for `return value`.
typedef struct __attribute__((packed)) {
  uint8_t mov;
  int32_t value;
  uint8_t ret;
} function;

#define RETURNING(value) (&(function){0xb8, value, 0xc3})

static inline int call(const void *entry) { return ((int (*)(void))entry)(); }

// Whether the kernel shows the page at `address` with `access`, such as "r-x".
static inline bool has_access(const void *address, const char *access) {
  FILE *maps = fopen("/proc/self/maps", "r");
  uintptr_t start, end;
  char found[5];
  bool has = false;
  while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, found) == 3)
    if (start <= (uintptr_t)address && (uintptr_t)address < end) has = !strncmp(found, access, 3);
  fclose(maps);
  return has;
}

static inline void await_success(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

#ifdef JITPORT_FREESTANDING
#include "platform.h"

static jitport_error *own_error(void *context) {
  static _Thread_local jitport_error error;
  return &error;
}

__attribute__((constructor)) static void set_platform(void) {
  jitport_platform table = linux_platform();
  table.thread_error = own_error;
  OK(jitport_platform_set(&table));
}
#endif
