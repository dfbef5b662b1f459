// Has a little code in each kind of memory, has had much more, and then aborts.
#include "check.h"

// A debugger reads these from the core dump.
const void *entries[5];

static const void *in_a_heap(jitport_strategy strategy, int value) {
  jitport_heap *heap;
  jitport_draft *draft;
  const void *entry, *freed;
  OK(jitport_heap_new(SIZED(jitport_heap_options, .strategy = strategy), &heap));
  OK(jitport_heap_publish(heap, RETURNING(value), sizeof(function), &entry));
  OK(jitport_draft_new(heap, JITPORT_SECTION_CODE, 32 << 20, 0, &draft, &freed));
  OK(jitport_draft_free(draft));
  return entry;
}

static const void *in_a_buffer(int value, bool is_sealed) {
  jitport_buffer *buffer;
  const void *entry;
  size_t len;
  OK(jitport_buffer_new(JITPORT_SECTION_CODE, NULL, &buffer));
  OK(jitport_buffer_append(buffer, RETURNING(value), sizeof(function)));
  if (is_sealed) OK(jitport_buffer_seal(buffer));
  OK(jitport_buffer_bytes(buffer, &entry, &len));
  return entry;
}

static const void *in_a_slab(int value) {
  jitport_slab_map *map;
  void *base, *key;
  OK(jitport_slab_map_new(NULL, &map));
  OK(jitport_slab_map_reserve(map, 64 << 20, &base));
  OK(jitport_slab_map_release(map, &base, 1));
  OK(jitport_slab_map_reserve(map, 1 << 30, &base));
  uint32_t access = JITPORT_ACCESS_READ | JITPORT_ACCESS_EXECUTE;
  jitport_segment segment = {sizeof segment, access, (char *)base + (5 << 20), 6,
                             RETURNING(value), 6};
  OK(jitport_slab_map_initialize(map, &segment, 1, NULL, 0, &key));
  return key;
}

int main(void) {
  entries[0] = in_a_heap(0, 10);
  entries[1] = in_a_heap(JITPORT_STRATEGY_FLIPPED_PAGES, 11);
  entries[2] = in_a_buffer(12, false);
  entries[3] = in_a_buffer(13, true);
  entries[4] = in_a_slab(14);
  abort();
}
