// Calls functions that lie where others did, or at the edge of what is committed. A tool that
// translates or checks each call must still get the right one.
#include "check.h"

#define ROUNDS 300
#define CHUNK (64 << 10)

static const void *publish(const jitport_heap *heap, int value, size_t len, size_t align) {
  jitport_draft *draft;
  const void *entry;
  OK(jitport_draft_new(heap, JITPORT_SECTION_CODE, len, align, &draft, &entry));
  OK(jitport_draft_write(draft, 0, RETURNING(value), sizeof(function)));
  OK(jitport_draft_publish(draft));
  OK(jitport_draft_free(draft));
  return entry;
}

static void in_a_heap(jitport_strategy strategy) {
  jitport_heap *heap;
  if (jitport_heap_new(SIZED(jitport_heap_options, .strategy = strategy), &heap)) {
    CHECK(strategy == JITPORT_STRATEGY_GUARDED_VIEWS);
    return;
  }
  // This keeps the chunk, so that nothing but a write changes the code in it.
  const void *lasting = publish(heap, -1, 64, 0), *first = NULL;
  bool was_reused = false;
  for (int value = 0; value < ROUNDS; value++) {
    const void *entry = publish(heap, value, 64, 0);
    CHECK(call(entry) == value && call(lasting) == -1);
    was_reused |= entry == first;
    if (!first) first = entry;
    OK(jitport_heap_release(heap, entry));
  }
  CHECK(was_reused);

  const void *below = publish(heap, 1, CHUNK, 0), *above = publish(heap, 2, CHUNK, 0);
  const void *apart = publish(heap, 3, 64, 8 << 20);
  OK(jitport_heap_release(heap, lasting));
  OK(jitport_heap_trim(heap));
  CHECK(call(below) == 1);
  OK(jitport_heap_release(heap, below));
  OK(jitport_heap_trim(heap));
  CHECK(call(above) == 2 && call(apart) == 3);
  OK(jitport_heap_free(heap));
}

static void in_buffers(void) {
  for (int value = 0; value < 20; value++) {
    jitport_buffer *buffer;
    const void *entry;
    size_t len;
    OK(jitport_buffer_new(JITPORT_SECTION_CODE, SIZED(jitport_buffer_options, .reservation = CHUNK),
                          &buffer));
    OK(jitport_buffer_append(buffer, RETURNING(value), sizeof(function)));
    OK(jitport_buffer_seal(buffer));
    OK(jitport_buffer_bytes(buffer, &entry, &len));
    CHECK(call(entry) == value);
    OK(jitport_buffer_free(buffer));
  }
}

static void in_a_slab(uint32_t access) {
  jitport_slab_map *map;
  void *base, *key;
  OK(jitport_slab_map_new(NULL, &map));
  OK(jitport_slab_map_reserve(map, CHUNK, &base));
  for (int value = 0; value < 20; value++) {
    jitport_segment segment = {sizeof segment, access, (char *)base + 4096, 6, RETURNING(value), 6};
    OK(jitport_slab_map_initialize(map, &segment, 1, NULL, 0, &key));
    CHECK(call(key) == value);
    OK(jitport_slab_map_deinitialize(map, &key, 1));
  }
  OK(jitport_slab_map_free(map));
}

int main(void) {
  in_a_heap(0);
  in_a_heap(JITPORT_STRATEGY_GUARDED_VIEWS);
  in_a_heap(JITPORT_STRATEGY_TWO_VIEWS);
  in_a_heap(JITPORT_STRATEGY_FLIPPED_PAGES);
  in_buffers();
  in_a_slab(JITPORT_ACCESS_READ | JITPORT_ACCESS_EXECUTE);
  in_a_slab(JITPORT_ACCESS_READ | JITPORT_ACCESS_WRITE | JITPORT_ACCESS_EXECUTE);
}
