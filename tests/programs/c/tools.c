// Names and unwind tables for blocks. The unwinder is asked here, and gdb and perf by the caller.
#include "check.h"

#include <unwind.h>

const void *_Unwind_Find_FDE(const void *address, void *bases[3]);

// x86-64 for `push 0; call *rdi; pop rax; ret`, which only its own table unwinds.
static const uint8_t CALLER[] = {0x6a, 0, 0xff, 0xd7, 0x58, 0xc3};

typedef struct __attribute__((packed)) {
  uint8_t cie[24];
  uint32_t len, distance_to_cie;
  uint64_t start, code_len;
  uint8_t rest[8];
  uint32_t terminator;
} table;

enum { ABSOLUTE = 0x04, RELATIVE = 0x1c };

static table table_of(uint64_t start, uint8_t encoding) {
  return (table){
      {20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, encoding, 12, 7, 8, 0x90, 1},
      28, 28, start, sizeof CALLER, {0, 0x42, 0x0e, 16}};
}

static bool is_known(const void *address) {
  void *bases[3];
  return _Unwind_Find_FDE(address, bases);
}

static int frames;

static _Unwind_Reason_Code count(struct _Unwind_Context *context, void *unused) {
  frames++;
  return _URC_NO_REASON;
}

static void trace(void) {
  frames = 0;
  _Unwind_Backtrace(count, NULL);
}

static void check_unwinds(const void *code) {
  trace();
  int without = frames;
  ((void (*)(void (*)(void)))code)(trace);
  CHECK(frames == without + 1);
}

static void two_functions_in_a_block(jitport_heap *heap, jitport_tools tools) {
  uint8_t both[32];
  const void *block;
  memcpy(both, CALLER, sizeof CALLER), memcpy(both + 16, CALLER, sizeof CALLER);
  OK(jitport_heap_publish(heap, both, sizeof both, &block));
  const char *first = block, *second = first + 16;
  table own = table_of((uintptr_t)first, ABSOLUTE);
  OK(jitport_heap_register(heap, tools, first, 16, "first_from_c", &own, sizeof own));
  FAILS(REFUSED, "outside the function",
        jitport_heap_register(heap, tools, second, 0, "", &own, sizeof own));
  own = table_of((uintptr_t)second, ABSOLUTE);
  OK(jitport_heap_register(heap, tools, second, 0, "second_from_c", &own, sizeof own));
  memset(&own, 0xff, sizeof own);

  // Neither of these releases the block.
  jitport_heap *other;
  OK(jitport_heap_new(NULL, &other));
  FAILS(NOT_LIVE, "", jitport_heap_release(heap, second));
  const void *elsewhere;
  OK(jitport_heap_publish(other, CALLER, sizeof CALLER, &elsewhere));
  own = table_of((uintptr_t)elsewhere, ABSOLUTE);
  OK(jitport_heap_register(other, tools, elsewhere, 0, NULL, &own, sizeof own));
  FAILS(NOT_LIVE, "", jitport_heap_release(other, first));
  check_unwinds(elsewhere);
  OK(jitport_heap_free(other));
  CHECK(!is_known(elsewhere));

  check_unwinds(first), check_unwinds(second);
  FAILS(INVALID, "do not fit", jitport_heap_register(heap, tools, second, 17, NULL, NULL, 0));
  FAILS(INVALID, "16 is not a set of tools",
        jitport_heap_register(heap, 16, first, 0, NULL, NULL, 0));
  OK(jitport_heap_release(heap, block));
  CHECK(!is_known(first) && !is_known(second));
  FAILS(NOT_LIVE, "", jitport_heap_register(heap, tools, first, 0, NULL, NULL, 0));
}

// Publishes the first `len` bytes of a table for `code`, as a linker would lay it out.
static const void *linked_table(jitport_heap *heap, const void *code, size_t len) {
  jitport_draft *draft;
  const void *address;
  OK(jitport_draft_new(heap, JITPORT_SECTION_READ_ONLY, len, 0, &draft, &address));
  table linked = table_of((uintptr_t)code - (uintptr_t)address - offsetof(table, start), RELATIVE);
  OK(jitport_draft_write(draft, 0, &linked, len));
  OK(jitport_draft_publish(draft) || jitport_draft_free(draft));
  return address;
}

static void linked_tables(jitport_heap *heap) {
  enum { COUNT = 1000 };
  const void *code[COUNT], *tables[COUNT];
  for (int at = 0; at < COUNT; at++) {
    OK(jitport_heap_publish(heap, CALLER, sizeof CALLER, &code[at]));
    tables[at] = linked_table(heap, code[at], sizeof(table));
    OK(jitport_heap_register_frames(heap, tables[at]));
  }
  FAILS(REFUSED, "already", jitport_heap_register_frames(heap, tables[0]));
  FAILS(REFUSED, "zero bytes", jitport_heap_register_frames(heap, linked_table(heap, code[0], 56)));
  FAILS(REFUSED, "outside the code",
        jitport_heap_register_frames(heap, linked_table(heap, CALLER, sizeof(table))));
  FAILS(NOT_LIVE, "", jitport_heap_register_frames(heap, CALLER));
  for (int at = 0; at < COUNT; at++) {
    check_unwinds(code[at]);
    OK(jitport_heap_release(heap, tables[at]));
    CHECK(!is_known(code[at]));
  }
}

int main(int argc, char **argv) {
  jitport_heap *heap;
  OK(jitport_heap_new(NULL, &heap));
  FAILS(INVALID, "heap is null", jitport_heap_register(NULL, 0, CALLER, 0, NULL, NULL, 0));
  FAILS(INVALID, "code is null", jitport_heap_register(heap, 0, NULL, 0, NULL, NULL, 0));
  FAILS(INVALID, "unwind_table is null", jitport_heap_register(heap, 0, CALLER, 0, NULL, NULL, 1));
  FAILS(INVALID, "heap is null", jitport_heap_register_frames(NULL, CALLER));
  FAILS(INVALID, "eh_frame is null", jitport_heap_register_frames(heap, NULL));

  jitport_tools for_perf = argc > 1 ? JITPORT_TOOL_PERF_MAP | JITPORT_TOOL_JITDUMP : 0;
  two_functions_in_a_block(heap, JITPORT_TOOL_UNWINDER | JITPORT_TOOL_GDB | for_perf);
  linked_tables(heap);
  OK(jitport_heap_free(heap));
  if (for_perf) printf("%d", getpid());
}
