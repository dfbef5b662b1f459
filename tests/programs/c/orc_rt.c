// orc-rt's entry points, called as orc-rt calls them, with arguments that are encoded here.
#include "notes.h"

typedef void entry_point(void *, void *, jitport_orc_rt_return, jitport_result);

static entry_point *const RESERVE = orc_rt_SimpleNativeMemoryMap_reserve_sps_wrapper;
static entry_point *const INITIALIZE = orc_rt_SimpleNativeMemoryMap_initialize_sps_wrapper;
static entry_point *const DEINITIALIZE =
    orc_rt_SimpleNativeMemoryMap_deinitializeMultiple_sps_wrapper;
static entry_point *const RELEASE = orc_rt_SimpleNativeMemoryMap_releaseMultiple_sps_wrapper;

static jitport_slab_map *map;
static char args[256];
static size_t args_len;
static jitport_result answer;

static void put(const void *bytes, size_t len) {
  memcpy(args + args_len, bytes, len);
  args_len += len;
}

static void put_word(uint64_t word) { put(&word, 8); }
static void put_bytes(const void *bytes, size_t len) { put_word(len), put(bytes, len); }
static void start(void) { args_len = 0, put_word((uintptr_t)map); }

static void hear(void *runtime, void *count, jitport_result result) {
  CHECK(runtime == &map);
  ++*(int *)count;
  OK(jitport_result_free(&answer));
  answer = result;
}

// Sends the first `len` bytes of the arguments, and returns those of the answer.
static const char *ask(entry_point *function, size_t len) {
  jitport_result owned;
  int count = 0;
  OK(jitport_result_new(args, len, &owned));
  function(&map, &count, hear, owned);
  CHECK(count == 1);
  return answer.len && answer.len <= 8 ? (char *)&answer.data : answer.data;
}

static char *expect_address(entry_point *function) {
  const char *bytes = ask(function, args_len);
  char *address;
  CHECK(answer.len == 9 && bytes[0] == 1);
  memcpy(&address, bytes + 1, 8);
  return address;
}

// `tag` is 0 for an Expected, and 1 for an Error.
static void expect_failure(entry_point *function, char tag, const char *text) {
  const char *bytes = ask(function, args_len);
  uint64_t len;
  CHECK(answer.len > 9 && bytes[0] == tag);
  memcpy(&len, bytes + 1, 8);
  CHECK(len == answer.len - 9 && memmem(bytes + 9, len, text, strlen(text)));
}

static void expect_success(entry_point *function) {
  CHECK(*ask(function, args_len) == 0 && answer.len == 1);
}

static void expect_out_of_band(entry_point *function, size_t len, const char *text) {
  CHECK(strstr(ask(function, len), text) && answer.len == 0);
}

// Every shorter form of the arguments is refused, before anything is done.
static void cut_short(entry_point *function) {
  for (size_t len = 0; len < args_len; len++) expect_out_of_band(function, len, "cannot decode");
}

static void start_request(char *base, const char *finalize) {
  start(), put_word(1);
  put(&(char){CODE}, 1), put_word((uintptr_t)base), put_word(PAGE), put_bytes(RETURNING(5), 6);
  put_word(1);
  put_word((uintptr_t)note), put_bytes(finalize, 1), put_word((uintptr_t)note), put_bytes("A", 1);
}

static void start_list(char *address) { start(), put_word(1), put_word((uintptr_t)address); }

int main(void) {
  OK(jitport_slab_map_new(NULL, &map));
  start(), put_word(UINT64_MAX);
  expect_failure(RESERVE, 0, "");
  start(), put_word(1 << 16);
  cut_short(RESERVE);
  char *base = expect_address(RESERVE);

  start_request(base, "!");
  expect_failure(INITIALIZE, 0, "out of band");
  start_request(base + (1 << 16), "a");
  expect_failure(INITIALIZE, 0, "outside");
  start_request(base, "a");
  cut_short(INITIALIZE);
  CHECK(expect_address(INITIALIZE) == base && call(base) == 5 && noted("!a"));

  start_list(base);
  cut_short(DEINITIALIZE), cut_short(RELEASE);
  expect_success(DEINITIALIZE);
  expect_failure(DEINITIALIZE, 1, "no region");
  CHECK(noted("A"));

  start_request(base, "a");
  expect_address(INITIALIZE);
  start_list(base);
  expect_success(RELEASE);
  expect_failure(RELEASE, 1, "no slab");
  CHECK(noted("aA"));

  start(), put_word(UINT64_MAX);
  expect_out_of_band(RELEASE, args_len, "cannot decode");
  args_len = 0, put_word(0), put_word(PAGE);
  expect_out_of_band(RESERVE, args_len, "the slab map is null");

  // With no one to answer, the arguments are still freed.
  jitport_result owned;
  OK(jitport_result_new(args, args_len, &owned));
  RESERVE(NULL, NULL, NULL, owned);
  CHECK(!strcmp(jitport_last_error()->message, "answer is null"));
  OK(jitport_result_free(&answer));
  OK(jitport_slab_map_free(map));
}
