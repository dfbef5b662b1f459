// Buffers of code and of constants.
#include "check.h"

static const char *bytes_of(const jitport_buffer *buffer, size_t expected_len) {
  const void *bytes;
  size_t len;
  OK(jitport_buffer_bytes(buffer, &bytes, &len));
  CHECK(len == expected_len);
  return bytes;
}

static void code_stays_in_place_and_is_sealed_once(void) {
  jitport_buffer *buffer;
  void *room;
  OK(jitport_buffer_new(JITPORT_SECTION_CODE, NULL, &buffer));
  const char *start = bytes_of(buffer, 0);
  OK(jitport_buffer_append(buffer, NULL, 0));
  OK(jitport_buffer_append(buffer, RETURNING(1), 6));
  OK(jitport_buffer_extend(buffer, 1 << 20, &room));
  CHECK(room == start + 6 && has_access(start, "rw-"));
  memcpy(room, RETURNING(2), 6);
  OK(jitport_buffer_seal(buffer));

  FAILS(SEALED, "sealed", jitport_buffer_append(buffer, "\xcc", 1));
  FAILS(SEALED, "sealed", jitport_buffer_extend(buffer, 1, &room));
  FAILS(SEALED, "sealed", jitport_buffer_seal(buffer));
  CHECK(!room && bytes_of(buffer, 6 + (1 << 20)) == start);
  CHECK(call(start) == 1 && call(start + 6) == 2 && has_access(start, "r-x"));
  OK(jitport_buffer_free(buffer));
  CHECK(!has_access(start, "r-x"));
}

static void constants_can_be_appended_to_themselves_as_they_move(void) {
  jitport_buffer *buffer;
  jitport_buffer_options *small = SIZED(jitport_buffer_options, .reservation = 4096);
  OK(jitport_buffer_new(JITPORT_SECTION_READ_ONLY, small, &buffer));
  OK(jitport_buffer_append(buffer, "abc", 3));
  size_t len = 3;
  for (; len < 1 << 20; len *= 2) OK(jitport_buffer_append(buffer, bytes_of(buffer, len), len));
  OK(jitport_buffer_seal(buffer));
  const char *bytes = bytes_of(buffer, len);
  for (size_t at = 0; at < len; at++) CHECK(bytes[at] == "abc"[at % 3]);
  CHECK(has_access(bytes, "r--"));
  OK(jitport_buffer_free(buffer));
}

static void refusals_change_nothing(void) {
  jitport_buffer *buffer;
  void *room;
  FAILS(INVALID, "code or read-only", jitport_buffer_new(JITPORT_SECTION_WRITABLE, NULL, &buffer));
  jitport_buffer_options *options = SIZED(jitport_buffer_options, .reservation = (size_t)1 << 60);
  FAILS(NO_MEMORY, "", jitport_buffer_new(JITPORT_SECTION_CODE, options, &buffer));
  CHECK(jitport_last_error()->os_error == ENOMEM && !buffer);

  options->reservation = 4096;
  OK(jitport_buffer_new(JITPORT_SECTION_CODE, options, &buffer));
  OK(jitport_buffer_append(buffer, RETURNING(3), 6));
  FAILS(OVER_LIMIT, "", jitport_buffer_extend(buffer, 4096, &room));
  FAILS(OVER_LIMIT, "", jitport_buffer_extend(buffer, SIZE_MAX, &room));
  CHECK(jitport_last_error()->os_error == 0);
  OK(jitport_buffer_seal(buffer));
  CHECK(call(bytes_of(buffer, 6)) == 3);
  OK(jitport_buffer_free(buffer));
}

int main(void) {
  code_stays_in_place_and_is_sealed_once();
  constants_can_be_appended_to_themselves_as_they_move();
  refusals_change_nothing();
}
