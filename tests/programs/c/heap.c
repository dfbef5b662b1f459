// The code heap and its drafts, and the conventions that every function shares.
#include "check.h"

static jitport_heap_info describe(const jitport_heap *heap) {
  jitport_heap_info info = {.size = sizeof info};
  OK(jitport_heap_describe(heap, &info));
  return info;
}

static const void *publish(const jitport_heap *heap, int value) {
  const void *entry;
  OK(jitport_heap_publish(heap, RETURNING(value), sizeof(function), &entry));
  return entry;
}

static void only_a_live_block_can_be_released(jitport_strategy strategy) {
  jitport_heap *heap, *other;
  OK(jitport_heap_new(SIZED(jitport_heap_options, .strategy = strategy), &heap));
  OK(jitport_heap_new(NULL, &other));
  const char *entry = publish(heap, 42);
  CHECK(call(entry) == 42 && has_access(entry, "r-x"));
  jitport_heap_info info = describe(heap);
  CHECK(info.strategy == strategy && info.blocks == 1 && info.live == sizeof(function));

  const void *dead[] = {NULL, entry + 1, entry + 64, &info, publish(other, 1), (void *)-1};
  for (int index = 0; index < 6; index++)
    FAILS(NOT_LIVE, "not the start of a live block", jitport_heap_release(heap, dead[index]));
  CHECK(call(entry) == 42);
  OK(jitport_heap_release(heap, entry));
  FAILS(NOT_LIVE, "not the start of a live block", jitport_heap_release(heap, entry));
  OK(jitport_heap_trim(heap));
  CHECK(describe(heap).blocks == 0 && describe(heap).committed == 0);
  OK(jitport_heap_free(heap));
  OK(jitport_heap_free(other));
  CHECK(!has_access(entry, "r-x"));
}

static void a_draft_is_relocated_and_then_takes_no_writes(void) {
  jitport_heap *heap;
  jitport_draft *data, *code;
  const void *variable, *entry;
  OK(jitport_heap_new(NULL, &heap));
  OK(jitport_draft_new(heap, JITPORT_SECTION_WRITABLE, 4, 4096, &data, &variable));
  OK(jitport_draft_new(heap, JITPORT_SECTION_CODE, 1000, 0, &code, &entry));
  CHECK((uintptr_t)variable % 4096 == 0);

  int32_t distance = (char *)variable - ((char *)entry + 6);
  OK(jitport_draft_write(code, 0, "\x8b\x05....\xc3", 7)); // mov eax, [rip + distance]; ret
  OK(jitport_draft_write(code, 2, &distance, 4));
  OK(jitport_draft_shrink(code, 7));
  FAILS(INVALID, "offset 8 do not fit", jitport_draft_write(code, 4, &distance, 4));
  FAILS(INVALID, "do not fit", jitport_draft_write(code, SIZE_MAX, &distance, 4));
  FAILS(NOT_LIVE, "live block", jitport_heap_release(heap, entry));
  FAILS(BUSY, "draft", jitport_heap_free(heap));
  OK(jitport_draft_publish(data));
  OK(jitport_draft_publish(code));

  FAILS(SEALED, "published", jitport_draft_write(code, 0, "\xcc", 1));
  FAILS(SEALED, "published", jitport_draft_shrink(code, 1));
  FAILS(SEALED, "published", jitport_draft_publish(code));
  OK(jitport_draft_free(code));
  *(int *)variable = 77;
  CHECK(call(entry) == 77);

  OK(jitport_draft_new(heap, JITPORT_SECTION_READ_ONLY, 10, 0, &code, &entry));
  OK(jitport_draft_free(code));
  CHECK(describe(heap).blocks == 2);
  FAILS(INVALID, "9 is not a section", jitport_draft_new(heap, 9, 1, 0, &code, &entry));
  FAILS(INVALID, "power of two",
        jitport_draft_new(heap, JITPORT_SECTION_CODE, 1, 3, &code, &entry));
  CHECK(!code && !entry);
  OK(jitport_heap_free(heap));
  OK(jitport_draft_free(data));
}

static void limits_are_errors(void) {
  jitport_heap *heap;
  jitport_draft *draft;
  const void *at;
  OK(jitport_heap_new(SIZED(jitport_heap_options, .range_len = 16 << 20, .budget = 1 << 20),
                      &heap));
  FAILS(OVER_LIMIT, "budget",
        jitport_draft_new(heap, JITPORT_SECTION_CODE, 2 << 20, 0, &draft, &at));
  FAILS(INVALID, "cannot have a length", jitport_heap_publish(heap, "", SIZE_MAX, &at));
  OK(jitport_heap_free(heap));
  OK(jitport_heap_new(SIZED(jitport_heap_options, .reach = 16 << 20), &heap));
  FAILS(OUT_OF_REACH, "", jitport_draft_new(heap, JITPORT_SECTION_CODE, 32 << 20, 0, &draft, &at));
  FAILS(OUT_OF_REACH, "", jitport_draft_new(heap, JITPORT_SECTION_CODE, SIZE_MAX, 0, &draft, &at));
  OK(jitport_heap_free(heap));
}

static void structs_of_other_versions_are_understood(void) {
  jitport_heap *heap;
  FAILS(INVALID, "set it to sizeof *options", jitport_heap_new(&(jitport_heap_options){0}, &heap));
  jitport_heap_options *by_pointer = &(jitport_heap_options){sizeof by_pointer, .budget = 1};
  FAILS(INVALID, "set it to sizeof *options", jitport_heap_new(by_pointer, &heap));
  FAILS(INVALID, "9 is not a strategy",
        jitport_heap_new(SIZED(jitport_heap_options, .strategy = 9), &heap));

  struct { jitport_heap_options known; size_t later; } newer = {{.size = sizeof newer}, 1};
  FAILS(INVALID, "this version lacks", jitport_heap_new(&newer.known, &heap));
  newer.later = 0;
  OK(jitport_heap_new(&newer.known, &heap));
  OK(jitport_heap_free(heap));

  // The sanitizer would see a byte beyond these.
  struct { size_t size; jitport_strategy strategy; } older = {sizeof older, 0};
  OK(jitport_heap_new((void *)&older, &heap));
  OK(jitport_heap_describe(heap, (void *)&older));
  CHECK(older.size == sizeof older && older.strategy == describe(heap).strategy);
  OK(jitport_heap_free(heap));
}

static void *churn(void *heap) {
  CHECK(jitport_last_error()->status == JITPORT_OK);
  for (int value = 0; value < 2000; value++) {
    const void *entry = publish(heap, value);
    CHECK(call(entry) == value);
    OK(jitport_heap_release(heap, entry));
  }
  FAILS(NOT_LIVE, "", jitport_heap_release(heap, NULL));
  return NULL;
}

static void threads_share_a_heap_and_not_their_errors(void) {
  jitport_heap *heap;
  pthread_t threads[3];
  OK(jitport_heap_new(NULL, &heap));
  FAILS(INVALID, "heap is null", jitport_heap_trim(NULL));
  for (int index = 0; index < 3; index++) pthread_create(&threads[index], NULL, churn, heap);
  for (int index = 0; index < 3; index++) pthread_join(threads[index], NULL);
  CHECK(describe(heap).blocks == 0 && !strcmp(jitport_last_error()->message, "heap is null"));
  OK(jitport_heap_free(heap));
}

static void churn_at_exit(void *heap) { OK(jitport_heap_release(heap, publish(heap, 1))); }

static void *leave_work(void *heap) {
  static pthread_key_t key;
  churn_at_exit(heap);
  CHECK(pthread_key_create(&key, churn_at_exit) == 0 && pthread_setspecific(key, heap) == 0);
  return NULL;
}

// By then the library's own state for the thread has been destroyed.
static void a_thread_uses_the_heap_as_it_ends(void) {
  jitport_heap *heap;
  pthread_t thread;
  OK(jitport_heap_new(NULL, &heap));
  pthread_create(&thread, NULL, leave_work, heap), pthread_join(thread, NULL);
  CHECK(describe(heap).blocks == 0);
  OK(jitport_heap_free(heap));
}

#ifdef JITPORT_HOSTED
static void a_child_has_its_own_code_near_the_program(void) {
  jitport_heap *heap;
  OK(jitport_heap_new(SIZED(jitport_heap_options, .near_to = (void *)publish), &heap));
  const void *entry = publish(heap, 1);
  CHECK(labs((char *)entry - (char *)publish) < INT32_MAX);
  pid_t child = fork();
  if (child == 0) {
    OK(jitport_heap_release(heap, entry));
    _exit(call(publish(heap, 2)) != 2);
  }
  await_success(child);
  CHECK(call(entry) == 1);
  OK(jitport_heap_free(heap));
}
#endif

int main(void) {
  only_a_live_block_can_be_released(JITPORT_STRATEGY_TWO_VIEWS);
  only_a_live_block_can_be_released(JITPORT_STRATEGY_FLIPPED_PAGES);
  a_draft_is_relocated_and_then_takes_no_writes();
  limits_are_errors();
  structs_of_other_versions_are_understood();
  threads_share_a_heap_and_not_their_errors();
  a_thread_uses_the_heap_as_it_ends();
#ifdef JITPORT_HOSTED
  a_child_has_its_own_code_near_the_program();
#endif
}
