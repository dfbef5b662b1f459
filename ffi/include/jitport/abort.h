// What the headers in C share. It is not for programs to include.

#ifndef JITPORT_ABORT_H
#define JITPORT_ABORT_H

#include <jitport.h>

#include <stdio.h>
#include <stdlib.h>

// For a hook whose caller cannot be told that it failed.
__attribute__((noreturn)) static inline void jitport_abort(void) {
  fprintf(stderr, "jitport: %s\n", jitport_last_error()->message);
  abort();
}

#endif // JITPORT_ABORT_H
