// The slab map.
#include "notes.h"

#define ACTIONS(...) {sizeof(jitport_action_pair), __VA_ARGS__}
#define PAIR(finalize, dealloc) ACTIONS({note, finalize, 1}, {note, dealloc, 1})
#define SEGMENT(...) (jitport_segment){sizeof(jitport_segment), __VA_ARGS__}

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

static jitport_segment page_at(char *address) { return SEGMENT(CODE, address, PAGE); }

static void a_region_lives_between_its_actions(void) {
  char *base = reserve(4 * PAGE);
  memcpy(base + 3 * PAGE, RETURNING(2), 6);
  jitport_segment segments[] = {
      SEGMENT(JITPORT_ACCESS_READ | JITPORT_SEGMENT_FINALIZE_ONLY, base, 8, "scaffold", 8),
      SEGMENT(CODE, base + PAGE, 6, RETURNING(1), 6),
      SEGMENT(JITPORT_ACCESS_READ | JITPORT_ACCESS_WRITE, base + 2 * PAGE, 100, "data", 4),
      SEGMENT(CODE | JITPORT_SEGMENT_IN_PLACE, base + 3 * PAGE, 6),
  };
  char mark = 'A';
  jitport_action_pair actions[] = {PAIR("a", &mark), ACTIONS(.finalize = {note, "b", 1}),
                                   ACTIONS(.dealloc = {note, "C", 1})};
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
  FAILS(INVALID, "outside", load(SEGMENT(CODE, base, 2 * PAGE), actions, 1));
  FAILS(INVALID, "wraps", load(SEGMENT(CODE, base, SIZE_MAX), actions, 1));
  FAILS(INVALID, "unknown flags", load(SEGMENT(32, base, 1), actions, 1));
  FAILS(INVALID, "content is null", load(SEGMENT(CODE, base, 1, NULL, 1), actions, 1));
  FAILS(INVALID, "in place", load(SEGMENT(JITPORT_SEGMENT_IN_PLACE, base, 1, "x", 1), actions, 1));
  CHECK(noted(""));

  // Every address is tried, whatever happens to the others.
  OK(load(page_at(base), (jitport_action_pair[]){PAIR("a", "!")}, 1));
  FAILS(NOT_LIVE, "out of band", jitport_slab_map_release(map, (void *[]){base, &base}, 2));
  CHECK(noted("a!") && !has_access(base, "r-x"));
}

static void arrays_of_a_later_version_are_understood(void) {
  char *base = reserve(2 * PAGE);
  struct { jitport_segment known; size_t later; } segments[] = {
      {{sizeof *segments, CODE, base, 6, RETURNING(1), 6}},
      {{0, CODE, base + PAGE, 6, RETURNING(2), 6}, 1},
  };
  struct { jitport_action_pair known; size_t later; } actions[] = {
      {{sizeof *actions, {note, "a", 1}}},
      {{sizeof *actions, {note, "b", 1}}},
  };
  void *key;
#define LOAD jitport_slab_map_initialize(map, &segments->known, 2, &actions->known, 2, &key)
  FAILS(INVALID, "segments[1].size is not", LOAD);
  segments[1].known.size = sizeof *segments;
  FAILS(INVALID, "this version lacks", LOAD);
  segments[1].later = 0;
  OK(LOAD);
  CHECK(noted("ab") && call(base) == 1 && call(base + PAGE) == 2);
  OK(jitport_slab_map_release(map, &key, 1));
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
    arrays_of_a_later_version_are_understood();
    a_detached_map_keeps_its_regions_until_it_is_freed();
  }
  map = NULL; // So that a leak is seen.
}
