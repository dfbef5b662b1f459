// Threads that share heaps and a slab map, and reuse each other's memory, with no race of their
// own. With an argument they do have one, which ThreadSanitizer must still find.
#include "check.h"

#define THREADS 4
#define BLOCKS 60

static jitport_heap *heaps[3];
static jitport_slab_map *map;
static const char code[4000] = {0xb8, 7, 0, 0, 0, 0xc3};
static bool races;
static int counter;
static pthread_barrier_t started;

// Drafts go from one thread to the next through this.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct draft { jitport_draft *handle; const void *at; } handed_over[3];

static void publish_and_release(const jitport_heap *heap) {
  const void *entries[BLOCKS];
  for (int at = 0; at < BLOCKS; at++)
    OK(jitport_heap_publish(heap, code, sizeof code, &entries[at]));
  for (int at = 0; at < BLOCKS; at++) {
    CHECK(call(entries[at]) == 7 && !memcmp(entries[at], code, sizeof code));
    OK(jitport_heap_release(heap, entries[at]));
  }
  OK(jitport_heap_describe(heap, SIZED(jitport_heap_info)));
  OK(jitport_heap_trim(heap));
}

static void use_a_variable(const jitport_heap *heap) {
  struct draft draft;
  OK(jitport_draft_new(heap, JITPORT_SECTION_WRITABLE, 1 << 16, 0, &draft.handle, &draft.at));
  OK(jitport_draft_publish(draft.handle));
  OK(jitport_draft_free(draft.handle));
  memcpy((void *)draft.at, code, sizeof code);
  OK(jitport_heap_release(heap, draft.at));
}

static void finish(const jitport_heap *heap, struct draft draft) {
  if (!draft.handle) return;
  OK(jitport_draft_shrink(draft.handle, 6));
  OK(jitport_draft_publish(draft.handle));
  OK(jitport_draft_free(draft.handle));
  CHECK(call(draft.at) == 7);
  OK(jitport_heap_release(heap, draft.at));
}

static void swap_drafts(int index) {
  struct draft mine, theirs;
  OK(jitport_draft_new(heaps[index], JITPORT_SECTION_CODE, 8000, 0, &mine.handle, &mine.at));
  OK(jitport_draft_write(mine.handle, 0, code, sizeof code));
  pthread_mutex_lock(&lock);
  theirs = handed_over[index], handed_over[index] = mine;
  pthread_mutex_unlock(&lock);
  finish(heaps[index], theirs);
}

static void fill_a_buffer(jitport_section section, size_t reservation) {
  jitport_buffer *buffer;
  void *room;
  OK(jitport_buffer_new(section, SIZED(jitport_buffer_options, .reservation = reservation),
                        &buffer));
  for (int count = 0; count < 8; count++) OK(jitport_buffer_append(buffer, code, sizeof code));
  OK(jitport_buffer_extend(buffer, sizeof code, &room));
  memcpy(room, code, sizeof code);
  OK(jitport_buffer_seal(buffer));
  OK(jitport_buffer_free(buffer));
}

static void load_a_slab(void) {
  void *base, *key;
  OK(jitport_slab_map_reserve(map, 1 << 16, &base));
  uint32_t access = JITPORT_ACCESS_READ | JITPORT_ACCESS_EXECUTE;
  jitport_segment segment = {sizeof segment, access, base, sizeof code, code, sizeof code};
  OK(jitport_slab_map_initialize(map, &segment, 1, NULL, 0, &key));
  CHECK(call(key) == 7);
  OK(jitport_slab_map_release(map, &base, 1));
}

static void *work(void *is_first) {
  jitport_heap *own;
  if (races) counter++, pthread_barrier_wait(&started);
  OK(jitport_heap_new(NULL, &own));
  publish_and_release(own);
  OK(jitport_heap_free(own));
  for (int round = 0; round < 30; round++) {
    fill_a_buffer(JITPORT_SECTION_CODE, 1 << 16);
    fill_a_buffer(JITPORT_SECTION_READ_ONLY, 4096);
  }
  for (int round = 0; round < 30; round++) load_a_slab();
  for (int round = 0; round < 9; round++) {
    publish_and_release(heaps[round % 3]);
    use_a_variable(heaps[round % 3]);
    if (round >= 6) swap_drafts(round % 3);
    if (is_first && round == 4) {
      pid_t child = fork();
      if (child == 0) execl("/bin/true", "true", NULL), _exit(1);
      await_success(child);
    }
  }
  return NULL;
}

int main(int argc, char **argv) {
  jitport_strategy strategies[] = {0, JITPORT_STRATEGY_TWO_VIEWS, JITPORT_STRATEGY_FLIPPED_PAGES};
  pthread_t threads[THREADS];
  races = argc > 1;
  pthread_barrier_init(&started, NULL, THREADS);
  OK(jitport_slab_map_new(NULL, &map));
  for (int at = 0; at < 3; at++)
    OK(jitport_heap_new(SIZED(jitport_heap_options, .strategy = strategies[at]), &heaps[at]));
  for (int at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, work, at ? NULL : heaps);
  for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
  for (int at = 0; at < 3; at++) {
    finish(heaps[at], handed_over[at]);
    OK(jitport_heap_free(heaps[at]));
  }
  OK(jitport_slab_map_free(map));
  return races && counter == 0;
}
