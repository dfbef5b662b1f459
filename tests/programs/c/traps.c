// Faults and endless loops in a heap's code are errors.
#include "check.h"

#include <signal.h>

static jitport_heap *heap;
static const void *illegal, *load, *spin, *recurse, *repeat;
static jitport_trap trap = {.size = sizeof trap};

static const void *publish(const char *code, size_t len) {
  const void *entry;
  OK(jitport_heap_publish(heap, code, len, &entry));
  return entry;
}

#define PUBLISH(code) publish(code, sizeof code - 1)

static jitport_status catch(const jitport_catch_options *options, const void *code, void *argument) {
  return jitport_catch(heap, options, code, argument, &trap);
}

// A sanitizer must forget this frame, or it reports the next one that lies there.
static void skipped(void *code) {
  volatile char bytes[100];
  bytes[(uintptr_t)code % 100] = 1;
  CHECK(call(code) && bytes[0]);
}

static void faults(void) {
  OK(catch(NULL, load, &trap));
  CHECK(trap.kind == 0);
  FAILS(TRAPPED, "bad access to 0x18", catch(NULL, load, (void *)24));
  CHECK(trap.kind == JITPORT_TRAP_FAULT && trap.signal == SIGSEGV);
  CHECK(trap.pc == load && trap.address == (void *)24);
  FAILS(TRAPPED, "stack overflow", catch(NULL, recurse, NULL));
  CHECK(trap.kind == JITPORT_TRAP_STACK_OVERFLOW && trap.caller_count == 64);
  CHECK(trap.callers[63] == (char *)recurse + 9);
  FAILS(TRAPPED, "bad access to 0x0", catch(NULL, repeat, NULL));
  CHECK(trap.kind == JITPORT_TRAP_FAULT && trap.pc == (char *)repeat + 9);
  for (int round = 0; round < 1000; round++)
    FAILS(TRAPPED, "illegal", jitport_catch(heap, NULL, skipped, (void *)illegal, NULL));
}

static bool is_unnamed(const void *code) {
  FAILS(TRAPPED, "illegal", catch(NULL, code, NULL));
  return !strchr(jitport_last_error()->message, '(');
}

static void a_message_names_the_registered_function(void) {
  const char *code = PUBLISH("\x90\x0f\x0b\x90\x90\x0f\x0b\x0f\x0b"); // three functions with ud2
  OK(jitport_heap_register(heap, JITPORT_TOOL_GDB, code, 3, "first", NULL, 0));
  OK(jitport_heap_register(heap, 0, code + 3, 4, "second\x1b", NULL, 0));
  OK(jitport_heap_register(heap, 0, code, 0, NULL, NULL, 0));
  FAILS(TRAPPED, "(first+0x1)", catch(NULL, code, NULL));
  FAILS(TRAPPED, "(second\\u{1b}+0x2)", catch(NULL, code + 3, NULL));
  CHECK(is_unnamed(code + 7) && is_unnamed(illegal));
  OK(jitport_heap_register(heap, 0, code, 3, "newer", NULL, 0));
  FAILS(TRAPPED, "(newer+0x1)", catch(NULL, code, NULL));
  OK(jitport_heap_release(heap, code));

  // The next function at that address does not inherit a name.
  const void *next;
  for (int tries = 0; (next = PUBLISH("\x0f\x0b")) != code; tries++) {
    CHECK(tries < 10000);
    OK(jitport_heap_release(heap, next));
  }
  CHECK(is_unnamed(next));
}

static bool is(void *expected, const void *address) { return expected == address; }

static void *stop(void *stopper) {
  OK(jitport_stopper_stop(stopper));
  return NULL;
}

static jitport_stopper *stopper;
static int waits;

static void wait_for_stop(void) {
  pthread_t thread;
  if (waits++) return;
  CHECK(!jitport_should_stop() && pthread_create(&thread, NULL, stop, stopper) == 0);
  CHECK(pthread_join(thread, NULL) == 0 && jitport_should_stop());
}

static void stops(void) {
  FAILS(TRAPPED, "timed out", catch(SIZED(jitport_catch_options, .timeout_ns = 9000000), spin, 0));
  CHECK(trap.kind == JITPORT_TRAP_TIMED_OUT);

  OK(jitport_stopper_new(&stopper));
  jitport_catch_options options = {.size = sizeof options, .stopper = stopper, .may_redirect = is};
  options.context = (char *)repeat + 10;
  FAILS(TRAPPED, "stopped", catch(&options, repeat, wait_for_stop));
  CHECK(trap.kind == JITPORT_TRAP_STOPPED);
  // ThreadSanitizer's code cannot be interrupted, so there a stop waits for the heap's.
  CHECK(getenv("TSAN_OPTIONS") || (trap.pc == options.context && waits == 1));
  FAILS(INVALID, "has served a call", catch(&options, spin, NULL));
  OK(jitport_stopper_free(stopper) || jitport_stopper_free(NULL));
}

static bool was_redirected;

static void ask_once(void) {
  if (waits++) return;
  OK(jitport_stopper_stop(stopper));
  CHECK(jitport_should_stop());
  void *volatile *frame = __builtin_frame_address(0);
  was_redirected = frame[1] != (char *)repeat + 10;
}

static bool redirects(bool (*may_redirect)(void *, const void *)) {
  jitport_catch_options options = {.size = sizeof options, .may_redirect = may_redirect};
  OK(jitport_stopper_new(&stopper));
  options.stopper = stopper, waits = 0;
  FAILS(TRAPPED, "stopped", catch(&options, repeat, ask_once));
  OK(jitport_stopper_free(stopper));
  return was_redirected;
}

static bool always(void *context, const void *address) { return (void)context, address; }

static void return_addresses_are_replaced_only_where_the_caller_allows(void) {
  CHECK(redirects(always) || getenv("TSAN_OPTIONS"));
  CHECK(!redirects(is) && !redirects(NULL));
}

static void handler(int signal, siginfo_t *info, void *context) {
  if (!jitport_handle_signal(signal, info, context)) _exit(info->si_addr != illegal);
}

static void mistakes(void) {
  FAILS(INVALID, "heap is null", jitport_catch(NULL, NULL, skipped, NULL, NULL));
  FAILS(INVALID, "body is null", jitport_catch(heap, NULL, NULL, NULL, NULL));
  FAILS(INVALID, "trap->size is 0", jitport_catch(heap, NULL, spin, NULL, &(jitport_trap){0}));
  FAILS(INVALID, "stopper is null", jitport_stopper_new(NULL));
  FAILS(INVALID, "stopper is null", jitport_stopper_stop(NULL));
}

int main(void) {
  OK(jitport_heap_new(NULL, &heap));
  illegal = PUBLISH("\x0f\x0b");                             // ud2
  load = PUBLISH("\x48\x8b\x07\xc3");                        // mov rax, [rdi]; ret
  spin = PUBLISH("\xeb\xfe");                                // jmp .
  recurse = PUBLISH("\x55\x48\x89\xe5\xe8\xf7\xff\xff\xff"); // push rbp; mov rbp, rsp; call .-4
  // push rbp; mov rbp, rsp; push rdi; push rdi; nop; again: call [rsp]; mov ecx, 1000; loop $; jmp again
  // The short loop gives a timer's tick some compiled code to land in.
  repeat = PUBLISH("\x55\x48\x89\xe5\x57\x57\x90\xff\x14\x24\xb9\xe8\x03\0\0\xe2\xfe\xeb\xf4");
  faults(), stops(), mistakes();
  return_addresses_are_replaced_only_where_the_caller_allows();
  a_message_names_the_registered_function();

  // The last fault is not expected, so the program's own handler ends it.
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
  jitport_catch_options options = {.size = sizeof options, .may_trap = is};
  options.context = (void *)PUBLISH("\x0f\x0b");
  FAILS(TRAPPED, "illegal", catch(&options, options.context, NULL));
  catch(&options, illegal, NULL);
  return 2;
}
