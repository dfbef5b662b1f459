// The slab map.
#include "notes.h"

#define PAIR(finalize, dealloc) {{note, finalize, 1}, {note, dealloc, 1}}

static jitport_slab_map *map;

static char *reserve(size_t len) {
  void *base;
  OK(jitport_slab_map_reserve(map, len, &base));
  return base;
}

static jitport_status load(jitport_segment segment, jitport_action_pair *actions, size_t count) {
  void *key;
  jitport_status status = jitport_slab_map_initialize(map, &segment, 1, actions, count, &key);
  CHECK(key == (status == JITPORT_OK ? segment.address : NULL));
  return status;
}

static jitport_segment page_at(char *address) {
  return (jitport_segment){address, PAGE, .flags = CODE};
}

static void a_region_lives_between_its_actions(void) {
  char *base = reserve(4 * PAGE);
  memcpy(base + 3 * PAGE, RETURNING(2), 6);
  jitport_segment segments[] = {
      {base, 8, "scaffold", 8, JITPORT_ACCESS_READ | JITPORT_SEGMENT_FINALIZE_ONLY},
      {base + PAGE, 6, RETURNING(1), 6, CODE},
      {base + 2 * PAGE, 100, "data", 4, JITPORT_ACCESS_READ | JITPORT_ACCESS_WRITE},
      {base + 3 * PAGE, 6, NULL, 0, CODE | JITPORT_SEGMENT_IN_PLACE},
  };
  char mark = 'A';
  jitport_action_pair actions[] = {PAIR("a", &mark), {{note, "b", 1}, {0}}, {{0}, {note, "C", 1}}};
  void *key;
  OK(jitport_slab_map_initialize(map, segments, 4, actions, 3, &key));
  mark = 'x';
  CHECK(noted("ab") && key == base + PAGE && call(key) == 1 && call(base + 3 * PAGE) == 2);
  CHECK(!strcmp(base + 2 * PAGE, "data") && has_access(key, "r-x"));
  FAILS(BUSY, "overlaps", load(page_at(key), NULL, 0));

  OK(jitport_slab_map_deinitialize(map, &key, 1));
  CHECK(noted("CA") && has_access(key, "rw-"));
  FAILS(NOT_LIVE, "no region", jitport_slab_map_deinitialize(map, &key, 1));
  OK(jitport_slab_map_release(map, (void *[]){base}, 1));
  FAILS(NOT_LIVE, "no slab", jitport_slab_map_release(map, (void *[]){base}, 1));
}

static void a_failed_request_is_undone(void) {
  char *base = reserve(PAGE);
  jitport_action_pair actions[] = {PAIR("a", "A"), PAIR("!", "B"), PAIR("?", "C")};
  FAILS(FAILED, "out of band", load(page_at(base), actions, 3));
  FAILS(FAILED, "in band", load(page_at(base), actions + 2, 1));
  CHECK(noted("a!A?"));

  FAILS(INVALID, "page boundary", load(page_at(base + 1), actions, 1));
  FAILS(INVALID, "outside", load((jitport_segment){base, 2 * PAGE, .flags = CODE}, actions, 1));
  FAILS(INVALID, "wraps", load((jitport_segment){base, SIZE_MAX, .flags = CODE}, actions, 1));
  FAILS(INVALID, "unknown flags", load((jitport_segment){base, 1, .flags = 32}, actions, 1));
  FAILS(INVALID, "content is null", load((jitport_segment){base, 1, NULL, 1, CODE}, actions, 1));
  jitport_segment both = {base, 1, "x", 1, JITPORT_SEGMENT_IN_PLACE};
  FAILS(INVALID, "in place", load(both, actions, 1));
  CHECK(noted(""));

  // Every address is tried, whatever happens to the others.
  OK(load(page_at(base), (jitport_action_pair[]){PAIR("a", "!")}, 1));
  FAILS(NOT_LIVE, "out of band", jitport_slab_map_release(map, (void *[]){base, &base}, 2));
  CHECK(noted("a!") && !has_access(base, "r-x"));
}

static void a_detached_map_keeps_its_regions_until_it_is_freed(void) {
  char *base = reserve(2 * PAGE);
  OK(load(page_at(base), (jitport_action_pair[]){PAIR("a", "A")}, 1));
  OK(load(page_at(base + PAGE), (jitport_action_pair[]){PAIR("b", "!")}, 1));
  OK(jitport_slab_map_detach(map));
  FAILS(CLOSED, "detached", jitport_slab_map_release(map, (void *[]){base}, 1));
  CHECK(noted("ab") && has_access(base, "r-x"));
  FAILS(FAILED, "out of band", jitport_slab_map_free(map));
  CHECK(noted("!A") && !has_access(base, "r-x"));
}

int main(void) {
  jitport_slab_map_options *options[] = {NULL, SIZED(jitport_slab_map_options, .range_len = 1)};
  for (int index = 0; index < 2; index++) {
    OK(jitport_slab_map_new(options[index], &map));
    a_region_lives_between_its_actions();
    a_failed_request_is_undone();
    a_detached_map_keeps_its_regions_until_it_is_freed();
  }
  map = NULL; // So that a leak is seen.
}
