// jitport for programs that embed LLVM 22: a JITLink memory manager on the code heap, and a
// SimpleRemoteEPC transport on a ring. It needs C++17, and neither exceptions nor RTTI.

#ifndef JITPORT_LLVM_H
#define JITPORT_LLVM_H

#include <jitport.h>

#include <llvm/ExecutionEngine/JITLink/JITLink.h>
#include <llvm/ExecutionEngine/JITLink/JITLinkMemoryManager.h>
#include <llvm/ExecutionEngine/Orc/Shared/SimpleRemoteEPCUtils.h>
#include <llvm/Support/Endian.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace jitport {

namespace detail {

inline llvm::Error failure(const llvm::Twine &message, std::error_code code) {
  return llvm::make_error<llvm::StringError>("jitport: " + message, code);
}

inline llvm::Error failure(const llvm::Twine &message) {
  return failure(message, llvm::inconvertibleErrorCode());
}

/// The outcome of this thread's latest call of the C library.
inline llvm::Error checked(jitport_status status) {
  if (status == JITPORT_OK)
    return llvm::Error::success();
  const jitport_error &error = *jitport_last_error();
  return error.os_error ? failure(error.message, {error.os_error, std::generic_category()})
                        : failure(error.message);
}

inline void add(llvm::Error &errors, llvm::Error error) {
  errors = llvm::joinErrors(std::move(errors), std::move(error));
}

template <auto FREE> struct Freeing {
  template <typename Handle> void operator()(Handle *handle) const { FREE(handle); }
};

template <typename Handle, auto FREE> using Owned = std::unique_ptr<Handle, Freeing<FREE>>;

} // namespace detail

/// Links into a code heap in this process, so that small modules share pages and mappings. Any
/// thread may use it. It must outlive what it has linked, as it does when an
/// `ExecutorProcessControl` owns it.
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
      llvm::Error errors = llvm::orc::shared::runDeallocActions(deallocActions);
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
      return llvm::orc::shared::runFinalizeActions(graph.allocActions())
          .moveInto(kept.deallocActions);
    }

    const jitport_heap *heap;
    llvm::jitlink::LinkGraph &graph;
    llvm::SmallVector<Draft, 4> drafts;
  };

  explicit HeapMemoryManager(jitport_heap *heap) : heap_(heap) {}

  detail::Owned<jitport_heap, jitport_heap_free> heap_;
};

/// Carries a controller's messages over shared memory, to an executor that offers a stream on a
/// Unix socket: `jitport-executor filedescs=FD,FD ring`, or `jitport_executor_serve_stream`.
///
///     SimpleRemoteEPC::Create<jitport::RingTransport>(std::move(dispatcher), {}, socket)
class RingTransport final : public llvm::orc::SimpleRemoteEPCTransport {
public:
  using Client = llvm::orc::SimpleRemoteEPCTransportClient;

  /// Waits for the offer, or for the socket's read timeout. The caller still closes `socket`. A
  /// frame from the executor that is longer than `maxFrame` ends the connection.
  ///
  /// Without an offer, the connection ends as soon as it starts. To fail here would destroy a
  /// `SimpleRemoteEPC` that has not been disconnected, which an LLVM with assertions aborts on.
  static llvm::Expected<std::unique_ptr<RingTransport>> Create(Client &client, int socket,
                                                               size_t maxFrame = 1 << 30) {
    jitport_stream *stream;
    llvm::Error handshake = detail::checked(jitport_stream_accept(socket, &stream));
    return std::unique_ptr<RingTransport>(
        new RingTransport(client, std::move(handshake), stream, maxFrame));
  }

  ~RingTransport() override {
    disconnect();
    if (listener.joinable())
      listener.join();
    llvm::consumeError(std::move(handshake));
  }

  llvm::Error start() override {
    listener = std::thread([this] {
      llvm::Error ending = listen();
      // From here on a call fails as it is sent, so the client knows of all that must be failed.
      close();
      client.handleDisconnect(std::move(ending));
    });
    return llvm::Error::success();
  }

  llvm::Error sendMessage(llvm::orc::SimpleRemoteEPCOpcode opcode, uint64_t sequence,
                          llvm::orc::ExecutorAddr tag, llvm::ArrayRef<char> payload) override {
    // A short frame goes in one piece, so that the executor does not wake for half of it.
    struct {
      Header header;
      char payload[480];
    } first;
    first.header.len = sizeof(Header) + payload.size();
    first.header.opcode = static_cast<uint64_t>(opcode);
    first.header.sequence = sequence;
    first.header.tag = tag.getValue();
    llvm::ArrayRef<char> head = payload.take_front(sizeof first.payload);
    llvm::ArrayRef<char> rest = payload.drop_front(head.size());
    std::copy(head.begin(), head.end(), first.payload);

    std::lock_guard lock(writing);
    if (isDisconnecting)
      return detail::failure("the connection has ended");
    jitport_status status =
        jitport_stream_write(stream.get(), &first, sizeof(Header) + head.size());
    if (status == JITPORT_OK && !rest.empty())
      status = jitport_stream_write(stream.get(), rest.data(), rest.size());
    return detail::checked(status);
  }

  void disconnect() override {
    std::lock_guard lock(interrupting);
    if (!isDisconnecting.exchange(true))
      jitport_stream_interrupt(stream.get());
  }

private:
  struct Header {
    llvm::support::ulittle64_t len, opcode, sequence, tag;
  };

  RingTransport(Client &client, llvm::Error handshake, jitport_stream *stream, size_t maxFrame)
      : client(client), handshake(std::move(handshake)), maxFrame(maxFrame), stream(stream),
        isDisconnecting(!stream) {}

  /// Delivers frames until the connection ends.
  llvm::Error listen() {
    using llvm::orc::SimpleRemoteEPCOpcode;
    if (handshake)
      return std::move(handshake);
    for (;;) {
      Header header;
      if (auto error = read(&header, sizeof header))
        return unlessDisconnecting(std::move(error));
      if (header.len < sizeof header || header.len > maxFrame)
        return detail::failure("the executor sent a frame of " + llvm::Twine(header.len) +
                               " bytes, and the range is 32 to " + llvm::Twine(maxFrame));
      if (header.opcode > static_cast<uint64_t>(SimpleRemoteEPCOpcode::LastOpC))
        return detail::failure("the executor sent the opcode " + llvm::Twine(header.opcode));

      auto payload = llvm::orc::shared::WrapperFunctionBuffer::allocate(header.len - sizeof header);
      if (!payload.data())
        return detail::failure("no memory for a frame of " + llvm::Twine(header.len) + " bytes");
      if (auto error = read(payload.data(), payload.size()))
        return unlessDisconnecting(std::move(error));
      auto next = client.handleMessage(static_cast<SimpleRemoteEPCOpcode>(header.opcode.value()),
                                       header.sequence, llvm::orc::ExecutorAddr(header.tag),
                                       std::move(payload));
      if (!next)
        return next.takeError();
      if (*next == Client::EndSession)
        return llvm::Error::success();
    }
  }

  llvm::Error read(void *buffer, size_t len) {
    for (size_t done = 0, part; done < len; done += part) {
      char *rest = static_cast<char *>(buffer) + done;
      if (auto error = detail::checked(jitport_stream_read(stream.get(), rest, len - done, &part)))
        return error;
      if (part == 0)
        return detail::failure("the executor has gone");
    }
    return llvm::Error::success();
  }

  llvm::Error unlessDisconnecting(llvm::Error error) const {
    if (!isDisconnecting)
      return error;
    llvm::consumeError(std::move(error));
    return llvm::Error::success();
  }

  /// Lets the executor see the end, without waiting for this object to be destroyed.
  void close() {
    disconnect();
    std::lock_guard lock(writing);
    stream.reset();
  }

  Client &client;
  llvm::Error handshake;
  const size_t maxFrame;
  /// Once `isDisconnecting` is set, only the listener and a write that had begun may use it.
  detail::Owned<jitport_stream, jitport_stream_free> stream;
  std::atomic<bool> isDisconnecting;
  /// Two locks, because an interrupt is what ends a write that waits for room.
  std::mutex writing, interrupting;
  std::thread listener;
};

} // namespace jitport

#endif // JITPORT_LLVM_H
