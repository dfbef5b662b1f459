// Xbyak's allocator, on a code heap. It needs C++11, and follows XBYAK_NO_EXCEPTION.

#ifndef JITPORT_XBYAK_H
#define JITPORT_XBYAK_H

#include <jitport.h>

#include <xbyak/xbyak.h>

namespace jitport {

/// Gives each generator whole pages, which can be written until `ready` and run after it. Threads
/// and generators may share one allocator, which must outlive them. After an error,
/// `jitport_last_error()` has the cause.
class XbyakAllocator : public Xbyak::Allocator {
public:
  /// `heap` must outlive the allocator. The default is that of `jitport_heap_shared`.
  explicit XbyakAllocator(const jitport_heap *heap = nullptr) : chosen(heap) {}

  /// In place of `code.ready()`: resolves the labels, and makes the code fit to run.
  void ready(Xbyak::CodeGenerator &code) const {
    code.ready();
    // The first byte could be taken for the end of another generator's open block.
    require(jitport_heap_end_write(heap(), code.getCode() + (code.getSize() > 1)));
  }

  /// Lets the generator write again. No thread may run its code until the next `ready`.
  void reopen(Xbyak::CodeGenerator &code) const {
    require(jitport_heap_begin_write(heap(), code.getCode(), SIZE_MAX, nullptr));
  }

  uint8_t *alloc(size_t len) override {
    const void *block;
    if (jitport_heap_reserve(heap(), JITPORT_SECTION_CODE_IN_PLACE, len, 0, &block))
      return nullptr;
    void *writable;
    if (jitport_heap_begin_write(heap(), block, len, &writable))
      jitport_heap_release(heap(), block);
    return static_cast<uint8_t *>(writable);
  }

  void free(uint8_t *block) override {
    if (block)
      jitport_heap_release(heap(), block);
  }

  bool useProtect() const override { return false; }

private:
  const jitport_heap *heap() const {
    const jitport_heap *heap = chosen;
    if (!heap)
      jitport_heap_shared(&heap);
    return heap;
  }

  static void require(jitport_status status) {
    using namespace Xbyak; // Its macro names `Error` and `local` without their namespace.
    if (status != JITPORT_OK)
      XBYAK_THROW(ERR_CANT_PROTECT)
  }

  const jitport_heap *chosen;
};

} // namespace jitport

#endif // JITPORT_XBYAK_H
