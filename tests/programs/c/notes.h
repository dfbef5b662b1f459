// An action for the slab map's tests.
#pragma once

#include "check.h"

enum { PAGE = 4096, CODE = JITPORT_ACCESS_READ | JITPORT_ACCESS_EXECUTE };

static char notes[32];

// Notes its one byte. With `!` it gives an out-of-band error, and with `?` LLVM's Error.
static jitport_result note(const char *args, size_t len) {
  CHECK(len == 1);
  strncat(notes, args, 1);
  jitport_result result;
  if (*args == '!') OK(jitport_result_new_error("out of band", &result));
  else if (*args == '?') OK(jitport_result_new("\1\7\0\0\0\0\0\0\0in band", 16, &result));
  else OK(jitport_result_new("", 1, &result));
  return result;
}

// Whether these are the notes since the last look.
static inline bool noted(const char *expected) {
  bool same = !strcmp(notes, expected);
  notes[0] = 0;
  return same;
}
