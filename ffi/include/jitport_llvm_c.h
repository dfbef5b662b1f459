// Memory for RuntimeDyld through LLVM's C API, on a code heap. It needs LLVM 19 to 22, and is valid
// C11 and C++17.
//
// That API has RuntimeDyld write each section at the address where it will be used. So an object's
// code takes whole pages, and so do its constants. LLVM registers the unwind tables itself, so use
// a heap in which `jitport_heap_register` registers none.

#ifndef JITPORT_LLVM_C_H
#define JITPORT_LLVM_C_H

#include <jitport/abort.h>

#include <llvm-c/OrcEE.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct jitport_llvm_block {
  struct jitport_llvm_block *older;
  const void *address;
  bool is_open;
} jitport_llvm_block;

// The part of a section's latest block that nothing uses yet.
typedef struct jitport_llvm_room {
  uintptr_t next, end;
} jitport_llvm_room;

typedef struct jitport_llvm_memory {
  const jitport_heap *heap;
  jitport_llvm_block *newest;
  jitport_llvm_room code, constants;
} jitport_llvm_memory;

// RuntimeDyld ends the process when it gets no memory, without saying why. This says why.
static inline uint8_t *jitport_llvm_open(jitport_llvm_memory *memory, jitport_section section,
                                         size_t len, size_t alignment) {
  jitport_llvm_block *block = memory ? (jitport_llvm_block *)malloc(sizeof *block) : NULL;
  void *start;
  if (!block)
    return NULL;
  if (jitport_heap_reserve(memory->heap, section, len, alignment, &block->address) ||
      jitport_heap_begin_write(memory->heap, block->address, len, &start))
    jitport_abort();
  block->older = memory->newest, block->is_open = true;
  memory->newest = block;
  return (uint8_t *)start;
}

static inline uint8_t *jitport_llvm_pack(jitport_llvm_memory *memory, jitport_section section,
                                         size_t len, size_t alignment) {
  if (!memory)
    return NULL;
  jitport_llvm_room *room =
      section == JITPORT_SECTION_CODE_IN_PLACE ? &memory->code : &memory->constants;
  // RuntimeDyld takes 16 for granted where it asks for no alignment.
  size_t mask = (alignment < 16 ? 16 : alignment) - 1;
  uintptr_t start = (room->next + mask) & ~mask;
  if (start >= room->end || len > room->end - start) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (len | (page - 1)) + 1;
    start = (uintptr_t)jitport_llvm_open(memory, section, whole ? whole : len, mask + 1);
    if (!start)
      return NULL;
    room->end = start + whole;
  }
  room->next = start + len;
  return (uint8_t *)start;
}

/// Makes the context of the four callbacks below. `heap` is a `jitport_heap` that outlives it.
static inline void *jitport_llvm_create_context(void *heap) {
  jitport_llvm_memory *memory = (jitport_llvm_memory *)calloc(1, sizeof *memory);
  if (memory)
    memory->heap = (const jitport_heap *)heap;
  return memory;
}

/// An `LLVMMemoryManagerAllocateCodeSectionCallback`.
static inline uint8_t *jitport_llvm_allocate_code(void *context, uintptr_t len, unsigned alignment,
                                                  unsigned id, const char *name) {
  (void)id, (void)name;
  return jitport_llvm_pack((jitport_llvm_memory *)context, JITPORT_SECTION_CODE_IN_PLACE, len,
                           alignment);
}

/// An `LLVMMemoryManagerAllocateDataSectionCallback`.
static inline uint8_t *jitport_llvm_allocate_data(void *context, uintptr_t len, unsigned alignment,
                                                  unsigned id, const char *name,
                                                  LLVMBool is_read_only) {
  (void)id, (void)name;
  jitport_llvm_memory *memory = (jitport_llvm_memory *)context;
  return is_read_only
             ? jitport_llvm_pack(memory, JITPORT_SECTION_READ_ONLY_IN_PLACE, len, alignment)
             : jitport_llvm_open(memory, JITPORT_SECTION_WRITABLE, len ? len : 1, alignment);
}

/// An `LLVMMemoryManagerFinalizeMemoryCallback`.
static inline LLVMBool jitport_llvm_finalize(void *context, char **message) {
  jitport_llvm_memory *memory = (jitport_llvm_memory *)context;
  if (!memory)
    return 0;
  memory->code.end = memory->constants.end = 0;
  for (jitport_llvm_block *block = memory->newest; block && block->is_open; block = block->older) {
    if (jitport_heap_end_write(memory->heap, block->address)) {
      const jitport_error *error = jitport_last_error();
      if ((*message = (char *)malloc(sizeof error->message)))
        strcpy(*message, error->message);
      return 1;
    }
    block->is_open = false;
  }
  return 0;
}

// MCJIT would ignore an error, and run pages that cannot be run.
static inline LLVMBool jitport_llvm_finalize_or_abort(void *context, char **message) {
  if (jitport_llvm_finalize(context, message))
    jitport_abort();
  return 0;
}

/// An `LLVMMemoryManagerDestroyCallback`. It releases all that was loaded with the context.
static inline void jitport_llvm_destroy(void *context) {
  jitport_llvm_memory *memory = (jitport_llvm_memory *)context;
  for (jitport_llvm_block *block; memory && (block = memory->newest); free(block)) {
    jitport_heap_release(memory->heap, block->address);
    memory->newest = block->older;
  }
  free(memory);
}

static inline void jitport_llvm_ignore(void *heap) { (void)heap; }

/// In place of `LLVMOrcCreateRTDyldObjectLinkingLayerWithSectionMemoryManager`.
static inline LLVMOrcObjectLayerRef jitport_llvm_object_layer(LLVMOrcExecutionSessionRef session,
                                                              const jitport_heap *heap) {
  return LLVMOrcCreateRTDyldObjectLinkingLayerWithMCJITMemoryManagerLikeCallbacks(
      session, (void *)heap, jitport_llvm_create_context, jitport_llvm_ignore,
      jitport_llvm_allocate_code, jitport_llvm_allocate_data, jitport_llvm_finalize,
      jitport_llvm_destroy);
}

/// For the `MCJMM` of `LLVMMCJITCompilerOptions`.
static inline LLVMMCJITMemoryManagerRef jitport_llvm_mcjit_memory(const jitport_heap *heap) {
  return LLVMCreateSimpleMCJITMemoryManager(jitport_llvm_create_context((void *)heap),
                                            jitport_llvm_allocate_code, jitport_llvm_allocate_data,
                                            jitport_llvm_finalize_or_abort, jitport_llvm_destroy);
}

#endif // JITPORT_LLVM_C_H
