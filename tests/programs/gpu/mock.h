// What the mocks of the vendors' libraries share: calls that fail on demand, and a count of what
// has not been given back. A misuse that a real library might let pass is an assertion here.
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The host faults if it follows such an address, as it would with most of a GPU's memory.
#define ON_DEVICE(pointer) ((uint64_t)(pointer) | 1ull << 62)
#define ON_HOST(address) ((char *)((uint64_t)(address) & ~(1ull << 62)))

static atomic_int held, calls_until_failure;
static const char *_Atomic failed_call;

// How many allocations, handles and counts the caller holds.
int mock_held(void) { return held; }

// Makes the nth call from now fail, where 1 is the next and 0 is none.
void mock_fail_call(int nth) {
  failed_call = nullptr;
  calls_until_failure = nth;
}

// The function that was made to fail, if one has been.
const char *mock_failed_call(void) { return failed_call; }

static bool is_turn_to_fail(const char *function) {
  if (atomic_fetch_sub(&calls_until_failure, 1) != 1)
    return false;
  failed_call = function;
  return true;
}

// One way to misbehave, which a test names here or in MOCK_QUIRK.
static const char *_Atomic quirk;
void mock_quirk(const char *name) { quirk = name; }
static bool has_quirk(const char *name) { return quirk && !strcmp(quirk, name); }

[[gnu::constructor]] static void read_environment(void) {
  quirk = getenv("MOCK_QUIRK");
  if (getenv("MOCK_FAIL_CALL"))
    mock_fail_call(atoi(getenv("MOCK_FAIL_CALL")));
}

[[gnu::destructor]] static void report(void) {
  if (getenv("MOCK_FAIL_CALL"))
    fprintf(stderr, "mock: failed %s, holding %d\n", failed_call ?: "nothing", held);
}
