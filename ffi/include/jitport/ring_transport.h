// A part of jitport_llvm.h: the transport for SimpleRemoteEPC.

#ifndef JITPORT_RING_TRANSPORT_H
#define JITPORT_RING_TRANSPORT_H

#include <jitport/llvm_errors.h>
#include <jitport/owned.h>

#include <llvm/ExecutionEngine/Orc/Shared/SimpleRemoteEPCUtils.h>
#include <llvm/Support/Endian.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

namespace jitport {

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

#if LLVM_VERSION_MAJOR >= 22
      auto payload = llvm::orc::shared::WrapperFunctionBuffer::allocate(header.len - sizeof header);
      if (!payload.data())
        return detail::failure("no memory for a frame of " + llvm::Twine(header.len) + " bytes");
#else
      llvm::orc::SimpleRemoteEPCArgBytesVector payload;
      payload.resize_for_overwrite(header.len - sizeof header);
#endif
      if (auto error = read(payload.data(), payload.size()))
        return unlessDisconnecting(std::move(error));
      auto next = client.handleMessage(SimpleRemoteEPCOpcode(uint64_t(header.opcode)),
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

#endif // JITPORT_RING_TRANSPORT_H
