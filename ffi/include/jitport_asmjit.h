// asmjit's JitRuntime, on a code heap. It needs C++17, and neither exceptions nor RTTI.

#ifndef JITPORT_ASMJIT_H
#define JITPORT_ASMJIT_H

#include <jitport/owned.h>

#include <asmjit/core.h>

#include <algorithm>

// asmjit 1.18 renamed nearly everything.
#if ASMJIT_LIBRARY_VERSION >= 0x011200
#define JITPORT_ASMJIT_NAME(earlier, later) later
#else
#define JITPORT_ASMJIT_NAME(earlier, later) earlier
#endif

namespace jitport {

/// Takes the place of `asmjit::JitRuntime`. Any thread may add and release. After an error from the
/// heap, `jitport_last_error()` has the cause.
class AsmjitRuntime : public asmjit::JitRuntime {
public:
  /// If the heap cannot be made, `heap()` is null and every `add` fails.
  explicit AsmjitRuntime(const jitport_heap_options *options = nullptr) noexcept {
    this->options.size = sizeof *options;
    if (options)
      this->options = *options;
    reset();
  }

  /// For `jitport_heap_patch` and the like. It is freed with the runtime.
  const jitport_heap *heap() const noexcept { return heap_.get(); }

  /// Releases all code, and changes `heap()`. The base class's `reset` is not virtual, and releases
  /// nothing.
  void reset(asmjit::ResetPolicy = asmjit::ResetPolicy::kSoft) noexcept {
    heap_.reset();
    jitport_heap *heap;
    jitport_heap_new(&options, &heap);
    heap_.reset(heap);
  }

  asmjit::Error _add(void **function, asmjit::CodeHolder *code) noexcept override {
    *function = nullptr;
    if (!heap_)
      return OUT_OF_MEMORY;
    const asmjit::Section &text = *code->JITPORT_ASMJIT_NAME(textSection, text_section)();
    size_t len = written(text);
    bool needsNoAddress = !code->JITPORT_ASMJIT_NAME(hasRelocEntries, has_reloc_entries)() &&
                          code->sections().size() == 1 && len > 0 && len == extent(text) &&
                          text.alignment() <= BLOCK_ALIGNMENT;
    if (!needsNoAddress)
      return addThroughDraft(function, *code);

    const void *entry;
    if (jitport_heap_publish(heap(), text.data(), len, &entry))
      return OUT_OF_MEMORY;
    *function = const_cast<void *>(entry);
    // With nothing to relocate, this only tells `code` its address.
    return relocate(*code, entry);
  }

  asmjit::Error _release(void *function) noexcept override {
    return jitport_heap_release(heap(), function) ? INVALID_ARGUMENT : OK;
  }

private:
  static constexpr size_t BLOCK_ALIGNMENT = 64;
  static constexpr asmjit::Error
      OK{},
      OUT_OF_MEMORY = asmjit::JITPORT_ASMJIT_NAME(kErrorOutOfMemory, Error::kOutOfMemory),
      NO_CODE = asmjit::JITPORT_ASMJIT_NAME(kErrorNoCodeGenerated, Error::kNoCodeGenerated),
      INVALID_ARGUMENT = asmjit::JITPORT_ASMJIT_NAME(kErrorInvalidArgument, Error::kInvalidArgument);

  asmjit::Error addThroughDraft(void **function, asmjit::CodeHolder &code) noexcept {
    if (asmjit::Error error = code.flatten(); error != OK)
      return error;
    if (asmjit::Error error = resolveFixups(code); error != OK)
      return error;
    size_t bound = size(code), alignment = BLOCK_ALIGNMENT;
    if (bound == 0)
      return NO_CODE;
    for (const asmjit::Section *section : code.sections())
      alignment = std::max<size_t>(alignment, section->alignment());

    jitport_draft *draft;
    const void *entry;
    if (jitport_draft_new(heap(), JITPORT_SECTION_CODE, bound, alignment, &draft, &entry))
      return OUT_OF_MEMORY;
    detail::Owned<jitport_draft, jitport_draft_free> owner(draft);
    if (asmjit::Error error = relocate(code, entry); error != OK)
      return error;
    for (const asmjit::Section *section : code.sections())
      if (copy(*section, draft))
        return OUT_OF_MEMORY;
    // Targets that turned out to be in reach need no entry in the table of addresses.
    size_t len = size(code);
    if ((len < bound && jitport_draft_shrink(draft, len)) || jitport_draft_publish(draft))
      return OUT_OF_MEMORY;
    *function = const_cast<void *>(entry);
    return OK;
  }

  /// What a section has beyond its buffer is zeros, and fresh code memory may hold traps.
  static jitport_status copy(const asmjit::Section &section, jitport_draft *draft) noexcept {
    static constexpr char ZEROS[1024] = {};
    size_t start = section.offset(), done = written(section), len = extent(section);
    jitport_status status = done ? jitport_draft_write(draft, start, section.data(), done) : 0;
    for (; !status && done < len; done += sizeof ZEROS)
      status = jitport_draft_write(draft, start + done, ZEROS, std::min(len - done, sizeof ZEROS));
    return status;
  }

  static size_t written(const asmjit::Section &section) noexcept {
    return section.JITPORT_ASMJIT_NAME(bufferSize, buffer_size)();
  }

  static size_t extent(const asmjit::Section &section) noexcept {
    return section.JITPORT_ASMJIT_NAME(realSize, real_size)();
  }

  static size_t size(const asmjit::CodeHolder &code) noexcept {
    return code.JITPORT_ASMJIT_NAME(codeSize, code_size)();
  }

  static asmjit::Error relocate(asmjit::CodeHolder &code, const void *base) noexcept {
    return code.JITPORT_ASMJIT_NAME(relocateToBase, relocate_to_base)(uintptr_t(base));
  }

  static asmjit::Error resolveFixups(asmjit::CodeHolder &code) noexcept {
#if ASMJIT_LIBRARY_VERSION >= 0x011100
    return code.JITPORT_ASMJIT_NAME(resolveCrossSectionFixups, resolve_cross_section_fixups)();
#else
    return code.resolveUnresolvedLinks();
#endif
  }

  jitport_heap_options options = {};
  detail::Owned<jitport_heap, jitport_heap_free> heap_;
};

} // namespace jitport

#undef JITPORT_ASMJIT_NAME

#endif // JITPORT_ASMJIT_H
