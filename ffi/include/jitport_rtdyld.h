// A memory manager for LLVM's RuntimeDyld, and so for MCJIT and RTDyldObjectLinkingLayer, on a code
// heap. It needs LLVM 19 to 22 and C++17, and neither exceptions nor RTTI.

#ifndef JITPORT_RTDYLD_H
#define JITPORT_RTDYLD_H

#include <jitport/llvm_errors.h>
#include <jitport/owned.h>

#include <llvm/ExecutionEngine/RTDyldMemoryManager.h>
#include <llvm/Support/Allocator.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace jitport {

/// Takes the place of `llvm::SectionMemoryManager`. Managers share their heap, so small modules
/// share pages, and all sections are in reach of each other. Destroying one releases what it loaded.
///
/// RuntimeDyld relocates code and constants in scratch memory, and `finalizeMemory` copies them.
class HeapRTDyldMemoryManager : public llvm::RTDyldMemoryManager {
public:
  /// `heap` must outlive the manager. The default is one that all such managers share. LLVM
  /// registers the unwind tables itself, so `jitport_heap_register` must register none there.
  explicit HeapRTDyldMemoryManager(const jitport_heap *heap = nullptr) : heap(heap) {}

  ~HeapRTDyldMemoryManager() override {
    // The unwinder reads a table as it forgets it.
    deregisterEHFrames();
    for (const void *block : blocks)
      jitport_heap_release(heap, block);
  }

  uint8_t *allocateCodeSection(uintptr_t len, unsigned alignment, unsigned id,
                               llvm::StringRef) override {
    return allocate(JITPORT_SECTION_CODE, len, alignment, id);
  }

  uint8_t *allocateDataSection(uintptr_t len, unsigned alignment, unsigned id, llvm::StringRef,
                               bool isReadOnly) override {
    return allocate(isReadOnly ? JITPORT_SECTION_READ_ONLY : JITPORT_SECTION_WRITABLE, len,
                    alignment, id);
  }

  void notifyObjectLoaded(llvm::RuntimeDyld &linker, const llvm::object::ObjectFile &) override {
    // After a failure the sections stay together in scratch memory, so that relocation succeeds.
    for (; problem.empty() && placed < sections.size(); placed++)
      linker.reassignSectionAddress(sections[placed].id, uintptr_t(sections[placed].address));
  }

  void registerEHFrames(uint8_t *, uint64_t address, size_t len) override {
    unwindTables.push_back({reinterpret_cast<uint8_t *>(address), len});
  }

  bool finalizeMemory(std::string *message = nullptr) override {
    for (Section &section : sections)
      if (problem.empty() && section.draft &&
          succeeded(jitport_draft_write(section.draft.get(), 0, section.scratch, section.len)))
        publish(section);
    if (problem.empty())
      for (auto [table, len] : unwindTables)
        RTDyldMemoryManager::registerEHFrames(table, uintptr_t(table), len);
    sections.clear(), unwindTables.clear();
    placed = 0;
    scratch = {};

    if (problem.empty())
      return false;
    // MCJIT passes no string, ignores the result, and would go on to run what is not there.
    if (!message)
      llvm::report_fatal_error(llvm::Twine(problem), false);
    *message = std::exchange(problem, {});
    return true;
  }

  using RTDyldMemoryManager::notifyObjectLoaded;

private:
  struct Section {
    unsigned id;
    size_t len;
    const void *address = nullptr;
    uint8_t *scratch = nullptr;
    /// Null once it is published.
    detail::Owned<jitport_draft, jitport_draft_free> draft = nullptr;
  };

  /// RuntimeDyld ends the process if this fails, so a failure waits for `finalizeMemory`.
  uint8_t *allocate(jitport_section kind, size_t len, unsigned alignment, unsigned id) {
    Section section = {id, std::max<size_t>(len, 1)};
    jitport_draft *draft;
    if ((heap || useDefaultHeap()) &&
        succeeded(
            jitport_draft_new(heap, kind, section.len, alignment, &draft, &section.address))) {
      section.draft.reset(draft);
      if (kind == JITPORT_SECTION_WRITABLE && publish(section))
        return static_cast<uint8_t *>(const_cast<void *>(section.address));
    }
    // RuntimeDyld aligns its stubs by their addresses in scratch memory.
    llvm::Align align(std::max(alignment, 64u));
    section.scratch = static_cast<uint8_t *>(scratch.Allocate(section.len, align));
    std::fill_n(section.scratch, section.len, 0);
    return sections.emplace_back(std::move(section)).scratch;
  }

  bool useDefaultHeap() {
    static std::mutex making;
    static jitport_heap *made;
    std::lock_guard lock(making);
    if (!made && !succeeded(jitport_heap_new(nullptr, &made)))
      return false;
    heap = made;
    return true;
  }

  bool publish(Section &section) {
    if (!succeeded(jitport_draft_publish(std::exchange(section.draft, nullptr).get())))
      return false;
    blocks.push_back(section.address);
    return true;
  }

  bool succeeded(jitport_status status) {
    if (status != JITPORT_OK && problem.empty())
      problem = llvm::toString(detail::checked(status));
    return status == JITPORT_OK;
  }

  const jitport_heap *heap;
  std::vector<const void *> blocks;

  // What has been loaded since the last `finalizeMemory`.
  std::vector<Section> sections;
  /// How many of those RuntimeDyld has been told the address of.
  size_t placed = 0;
  std::vector<EHFrame> unwindTables;
  llvm::BumpPtrAllocator scratch;
  std::string problem;
};

} // namespace jitport

#endif // JITPORT_RTDYLD_H
