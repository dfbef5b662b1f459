// A part of jitport_llvm.h: the memory manager for JITLink.

#ifndef JITPORT_HEAP_MEMORY_MANAGER_H
#define JITPORT_HEAP_MEMORY_MANAGER_H

#include <jitport/llvm_errors.h>
#include <jitport/owned.h>

#include <llvm/ExecutionEngine/JITLink/JITLink.h>
#include <llvm/ExecutionEngine/JITLink/JITLinkMemoryManager.h>

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace jitport {

/// Links into a code heap in this process, so that small modules share pages and mappings. Any
/// thread may use it. It must outlive what it has linked, as it does when it is given to
/// `createOnHeap`.
class HeapMemoryManager final : public llvm::jitlink::JITLinkMemoryManager {
public:
  static llvm::Expected<std::unique_ptr<HeapMemoryManager>>
  Create(const jitport_heap_options *options = nullptr) {
    jitport_heap *heap;
    if (auto error = detail::checked(jitport_heap_new(options, &heap)))
      return error;
    return std::unique_ptr<HeapMemoryManager>(new HeapMemoryManager(heap));
  }

  /// For `jitport_heap_describe` and `jitport_heap_trim`, or for code of the program's own.
  const jitport_heap *heap() const { return heap_.get(); }

  void allocate(const llvm::jitlink::JITLinkDylib *, llvm::jitlink::LinkGraph &graph,
                OnAllocatedFunction done) override {
    auto link = std::make_unique<Link>(heap(), graph);
    if (auto error = link->layOut()) {
      link.reset();
      return done(std::move(error));
    }
    done(std::move(link));
  }

  void deallocate(std::vector<FinalizedAlloc> allocations, OnDeallocatedFunction done) override {
    llvm::Error errors = llvm::Error::success();
    for (FinalizedAlloc &allocation : llvm::reverse(allocations)) {
      std::unique_ptr<Linked> linked(allocation.release().toPtr<Linked *>());
      detail::add(errors, linked->release(heap()));
    }
    done(std::move(errors));
  }

  using JITLinkMemoryManager::allocate;
  using JITLinkMemoryManager::deallocate;

private:
  /// Published blocks, and what must run before they go.
  struct Linked {
    llvm::SmallVector<const void *, 3> blocks;
    std::vector<llvm::orc::shared::WrapperFunctionCall> deallocActions;

    llvm::Error release(const jitport_heap *heap) const {
      llvm::Error errors = llvm::Error::success();
      for (const auto &action : llvm::reverse(deallocActions))
        detail::add(errors, action.runWithSPSRetErrorMerged());
      for (const void *block : blocks)
        detail::add(errors, detail::checked(jitport_heap_release(heap, block)));
      return errors;
    }
  };

  /// A graph that has its addresses. It is relocated in the graph's own memory, and then copied.
  class Link final : public InFlightAlloc {
  public:
    Link(const jitport_heap *heap, llvm::jitlink::LinkGraph &graph) : heap(heap), graph(graph) {}

    llvm::Error layOut() {
      llvm::jitlink::BasicLayout layout(graph);
      for (auto &[group, segment] : layout.segments())
        if (auto error = place(group, segment))
          return error;
      return layout.apply();
    }

    // LLVM may destroy this object inside `done`, so calling that comes last.

    void abandon(OnAbandonedFunction done) override {
      drafts.clear();
      done(llvm::Error::success());
    }

    void finalize(OnFinalizedFunction done) override {
      auto kept = std::make_unique<Linked>();
      Linked finalizeOnly;
      llvm::Error errors = publish(*kept, finalizeOnly);
      drafts.clear();
      detail::add(errors, finalizeOnly.release(heap));
      if (errors)
        return done(llvm::joinErrors(std::move(errors), kept->release(heap)));
      done(FinalizedAlloc(llvm::orc::ExecutorAddr::fromPtr(kept.release())));
    }

  private:
    struct Draft {
      detail::Owned<jitport_draft, jitport_draft_free> handle;
      const void *address;
      llvm::ArrayRef<char> content;
      bool isFinalizeOnly;
    };

    llvm::Error place(llvm::orc::AllocGroup group, llvm::jitlink::BasicLayout::Segment &segment) {
      using llvm::orc::MemProt, llvm::operator&;
      bool isCode = (group.getMemProt() & MemProt::Exec) != MemProt::None;
      bool isWritable = (group.getMemProt() & MemProt::Write) != MemProt::None;
      if (isCode && isWritable)
        return detail::failure(graph.getName() + " has a section that is writable and executable");
      jitport_section section = isCode       ? JITPORT_SECTION_CODE
                                : isWritable ? JITPORT_SECTION_WRITABLE
                                             : JITPORT_SECTION_READ_ONLY;

      size_t len = llvm::SaturatingAdd<uint64_t>(segment.ContentSize, segment.ZeroFillSize);
      jitport_draft *handle;
      const void *address;
      if (auto error = detail::checked(jitport_draft_new(
              heap, section, len, segment.Alignment.value(), &handle, &address)))
        return error;

      // Only data starts as zeros.
      llvm::MutableArrayRef<char> content = workingMemory(isCode ? len : segment.ContentSize);
      std::fill(content.begin(), content.end(), 0);
      segment.Addr = llvm::orc::ExecutorAddr::fromPtr(address);
      segment.WorkingMem = content.data();
      bool isFinalizeOnly = group.getMemLifetime() == llvm::orc::MemLifetime::Finalize;
      drafts.push_back({decltype(Draft::handle)(handle), address, content, isFinalizeOnly});
      return llvm::Error::success();
    }

    /// Some of LLVM's users of this memory lay structs over it, and the graph aligns nothing.
    llvm::MutableArrayRef<char> workingMemory(size_t len) {
      const llvm::Align align(alignof(std::max_align_t));
      llvm::MutableArrayRef<char> room = graph.allocateBuffer(len + align.value());
      return room.slice(llvm::offsetToAlignedAddr(room.data(), align), len);
    }

    llvm::Error publish(Linked &kept, Linked &finalizeOnly) {
      for (auto &[handle, address, content, isFinalizeOnly] : drafts) {
        if (auto error = detail::checked(
                jitport_draft_write(handle.get(), 0, content.data(), content.size())))
          return error;
        if (auto error = detail::checked(jitport_draft_publish(handle.get())))
          return error;
        (isFinalizeOnly ? finalizeOnly : kept).blocks.push_back(address);
      }
      // LLVM's own loop for this has a different signature in LLVM 21.
      for (auto &[finalize, dealloc] : std::exchange(graph.allocActions(), {})) {
        if (finalize)
          if (auto error = finalize.runWithSPSRetErrorMerged())
            return error;
        if (dealloc)
          kept.deallocActions.push_back(std::move(dealloc));
      }
      return llvm::Error::success();
    }

    const jitport_heap *heap;
    llvm::jitlink::LinkGraph &graph;
    llvm::SmallVector<Draft, 4> drafts;
  };

  explicit HeapMemoryManager(jitport_heap *heap) : heap_(heap) {}

  detail::Owned<jitport_heap, jitport_heap_free> heap_;
};

} // namespace jitport

#endif // JITPORT_HEAP_MEMORY_MANAGER_H
