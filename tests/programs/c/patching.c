// Writing in place, patching, finding and reserving, in the ways that JITs call their allocators.
#include "check.h"

#include <signal.h>

enum { MIB = 1 << 20 };

static jitport_heap *heap;

static const char *reserve(jitport_section section, size_t len) {
  const void *address;
  OK(jitport_heap_reserve(heap, section, len, 0, &address));
  return address;
}

static size_t committed(void) {
  jitport_heap_info info = {.size = sizeof info};
  OK(jitport_heap_describe(heap, &info));
  return info.committed;
}

// It relocates against one address, and copies to the other.
static void an_assembler_fills_a_draft(void) {
  jitport_draft *draft;
  const void *entry;
  void *writable, *again;
  OK(jitport_draft_new(heap, JITPORT_SECTION_CODE, 1000, 0, &draft, &entry));
  OK(jitport_draft_begin_write(draft, &writable));
  CHECK((char *)writable == (char *)entry + jitport_heap_write_offset(heap));
  *(function *)writable = *RETURNING(1);
  OK(jitport_draft_end_write(draft));
  OK(jitport_draft_begin_write(draft, &again));
  ((function *)again)->value++;
  OK(jitport_draft_shrink(draft, sizeof(function)));
  OK(jitport_draft_publish(draft));
  FAILS(SEALED, "published", jitport_draft_begin_write(draft, &again));
  OK(jitport_draft_free(draft));
  CHECK(again == NULL && call(entry) == 2);
  OK(jitport_heap_release(heap, entry));
}

// It keeps only the offset, and later rewrites constants by their writable addresses.
static void hooks_open_and_close_a_block_with_any_range(void) {
  const char *entry = reserve(JITPORT_SECTION_CODE, 300);
  function *writable = (function *)(entry + jitport_heap_write_offset(heap));
  OK(jitport_heap_begin_write(heap, entry, 300, NULL));
  *writable = *RETURNING(1);
  OK(jitport_heap_end_write(heap, entry + 5));
  CHECK(call(entry) == 1);

  OK(jitport_heap_begin_write(heap, (char *)writable + 1, 4, NULL));
  pid_t child = fork();
  writable->value = child ? 2 : 3;
  OK(jitport_heap_end_write(heap, writable));
  if (!child) _exit(call(entry) != 3);
  await_success(child);
  CHECK(call(entry) == 2);

  // A compilation that fails frees its block without an end.
  OK(jitport_heap_begin_write(heap, entry, 300, NULL));
  OK(jitport_heap_release(heap, entry));
  FAILS(NOT_LIVE, "not in a live block", jitport_heap_end_write(heap, entry));
}

// It maps one large region, and protects a few pages of it around each function.
static void an_emitter_writes_where_it_runs(void) {
  OK(jitport_heap_trim(heap));
  const char *region = reserve(JITPORT_SECTION_CODE_IN_PLACE, 128 * MIB);
  for (int index = 0; index < 100; index++) {
    const char *entry = region + index * 1000;
    void *writable;
    OK(jitport_heap_begin_write(heap, entry, sizeof(function), &writable));
    CHECK(writable == entry && has_access(entry, "rw-"));
    *(function *)writable = *RETURNING(index);
    OK(jitport_heap_end_write(heap, entry));
    CHECK(has_access(entry, "r-x") && call(entry) == index && call(region) == 0);
  }
  CHECK(committed() == 128 << 10);
  OK(jitport_heap_release(heap, region));
  CHECK(committed() == 0);
}

static void a_patch_fits_its_block_or_changes_nothing(void) {
  const void *block;
  OK(jitport_heap_publish(heap, RETURNING(1), sizeof(function), &block));
  const char *entry = block;
  OK(jitport_heap_patch(heap, entry + 1, &(int32_t){77}, 4));
  OK(jitport_heap_sync_cores(heap));
  OK(jitport_heap_patch(heap, entry, NULL, 0));
  FAILS(INVALID, "end at offset 7 do not fit a block of 6",
        jitport_heap_patch(heap, entry + 3, "four", 4));
  FAILS(NOT_LIVE, "not in a live block", jitport_heap_patch(heap, entry + 6, "x", 1));
  FAILS(NOT_LIVE, "not in a live block", jitport_heap_patch(heap, &heap, "x", 1));
  FAILS(INVALID, "overlap", jitport_heap_patch(heap, entry, entry + 1, 2));
  FAILS(INVALID, "overlap",
        jitport_heap_patch(heap, entry, entry + jitport_heap_write_offset(heap) + 1, 2));
  FAILS(INVALID, "not a section", jitport_heap_reserve(heap, 9, 1, 0, &block));
  FAILS(OUT_OF_REACH, "no gap", jitport_heap_reserve(heap, 0, SIZE_MAX, 0, &block));
  CHECK(call(entry) == 77);
  OK(jitport_heap_release(heap, entry));
}

static void a_wrong_kind_of_address_is_named(void) {
  jitport_draft *draft;
  const void *entry;
  OK(jitport_draft_new(heap, JITPORT_SECTION_CODE, 64, 0, &draft, &entry));
  FAILS(NOT_LIVE, "a draft is not live", jitport_heap_patch(heap, entry, "x", 1));
  FAILS(NOT_LIVE, "a draft is not live", jitport_heap_register(heap, 0, entry, 0, "", NULL, 0));
  FAILS(NOT_LIVE, "a draft is not live", jitport_heap_release(heap, entry));
  OK(jitport_draft_publish(draft));
  OK(jitport_draft_free(draft));
  const char *alias = (const char *)entry + jitport_heap_write_offset(heap);
  if (alias != entry) {
    FAILS(NOT_LIVE, "write offset", jitport_heap_patch(heap, alias, "x", 1));
    FAILS(NOT_LIVE, "write offset", jitport_heap_register(heap, 0, alias, 0, "", NULL, 0));
    FAILS(NOT_LIVE, "write offset", jitport_heap_release(heap, alias));
  }
  OK(jitport_heap_release(heap, entry));
}

static void a_writable_reservation_is_committed_as_it_is_opened(void) {
  OK(jitport_heap_trim(heap));
  char *region = (char *)reserve(JITPORT_SECTION_WRITABLE, 8 * MIB);
  CHECK(committed() == 0);
  OK(jitport_heap_begin_write(heap, region, 1, NULL));
  *region = 1;
  CHECK(committed() == 64 << 10);
  OK(jitport_heap_release(heap, region));
}

static const void *volatile found_start;
static volatile size_t found_len;

static void find_the_trap(int signal, siginfo_t *info, void *context) {
  const void *start, *pc = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  size_t len;
  if (jitport_heap_find(heap, pc, &start, &len) == JITPORT_OK) found_start = start, found_len = len;
}

static void a_signal_handler_finds_the_code_that_trapped(void) {
  const void *entry, *start = &start;
  size_t len = 1;
  OK(jitport_heap_publish(heap, "\x90\xcc\xc3", 3, &entry)); // nop; int3; ret
  sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = find_the_trap, .sa_flags = SA_SIGINFO},
            NULL);
  call(entry);
  CHECK(found_start == entry && found_len == 3);
  OK(jitport_heap_find(heap, entry, NULL, NULL));
  OK(jitport_heap_release(heap, entry));
  CHECK(jitport_heap_find(heap, entry, &start, &len) == JITPORT_ERROR_NOT_LIVE && !start && !len);
  CHECK(jitport_heap_find(NULL, entry, &start, &len) == JITPORT_ERROR_INVALID);
}

int main(void) {
  // The first is the best that the host allows.
  jitport_strategy strategies[] = {0, JITPORT_STRATEGY_TWO_VIEWS, JITPORT_STRATEGY_FLIPPED_PAGES};
  for (int index = 0; index < 3; index++) {
    OK(jitport_heap_new(SIZED(jitport_heap_options, .strategy = strategies[index]), &heap));
    an_assembler_fills_a_draft();
    hooks_open_and_close_a_block_with_any_range();
    an_emitter_writes_where_it_runs();
    a_patch_fits_its_block_or_changes_nothing();
    a_wrong_kind_of_address_is_named();
    a_writable_reservation_is_committed_as_it_is_opened();
    a_signal_handler_finds_the_code_that_trapped();
    OK(jitport_heap_free(heap));
  }
}
