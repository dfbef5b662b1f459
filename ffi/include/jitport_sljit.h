// sljit's hooks for executable memory, on a code heap. Include this from sljitConfigPre.h. It is
// valid C99 and C++.

#ifndef JITPORT_SLJIT_H
#define JITPORT_SLJIT_H

#include <jitport/abort.h>

#undef SLJIT_EXECUTABLE_ALLOCATOR
#define SLJIT_EXECUTABLE_ALLOCATOR 0
// Only with this does sljit write at one address and run at another.
#undef SLJIT_PROT_EXECUTABLE_ALLOCATOR
#define SLJIT_PROT_EXECUTABLE_ALLOCATOR 1

#define SLJIT_MALLOC_EXEC(size, data) jitport_sljit_allocate(size)
#define SLJIT_FREE_EXEC(code, data) jitport_sljit_free(code)
#define SLJIT_EXEC_OFFSET(writable) (-jitport_heap_write_offset(JITPORT_SLJIT_HEAP))
#define SLJIT_UPDATE_WX_FLAGS(from, to, run) jitport_sljit_protect(from, to, run)

#ifndef JITPORT_SLJIT_HEAP
/// The heap. A program may define another, which is the same in every file and at every use.
#define JITPORT_SLJIT_HEAP jitport_sljit_shared_heap()
#endif

static inline const jitport_heap *jitport_sljit_shared_heap(void) {
  const jitport_heap *heap;
  jitport_heap_shared(&heap);
  return heap;
}

// sljit starts to write without a word, so a new block is open.
static inline void *jitport_sljit_allocate(size_t len) {
  const jitport_heap *heap = JITPORT_SLJIT_HEAP;
  const void *code;
  void *writable;
  if (!heap || jitport_heap_reserve(heap, JITPORT_SECTION_CODE, len, 0, &code))
    return NULL;
  if (jitport_heap_begin_write(heap, code, len, &writable))
    jitport_heap_release(heap, code);
  return writable;
}

static inline void jitport_sljit_free(const void *code) {
  jitport_heap_release(JITPORT_SLJIT_HEAP, code);
}

// sljit passes running or writable addresses, and cannot be told of a failure. To go on would write
// to a parent's code after a fork, or run code that other cores do not see.
static inline void jitport_sljit_protect(const void *from, const void *to, int run) {
  const jitport_heap *heap = JITPORT_SLJIT_HEAP;
  size_t len = (size_t)((const char *)to - (const char *)from);
  jitport_status status =
      run ? jitport_heap_end_write(heap, from) : jitport_heap_begin_write(heap, from, len, NULL);
  // With SLJIT_GENERATE_CODE_BUFFER, code may also lie in memory that the program manages.
  if (status != JITPORT_OK && status != JITPORT_ERROR_NOT_LIVE)
    jitport_abort();
}

#endif // JITPORT_SLJIT_H
