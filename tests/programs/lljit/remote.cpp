// LLJIT with its executor at the other end of a ring: remote EXECUTOR ACT [ORC RUNTIME] [FILE]

#include "common.h"

#include <fcntl.h>
#include <random>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

using jitport::RingTransport;

namespace {

struct Sockets {
  int ends[2];
  Sockets() {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  }
  ~Sockets() { close(ends[0]); }
};

pid_t executor;

Expected<std::unique_ptr<SimpleRemoteEPC>> connect(const char *path) {
  Sockets sockets;
  std::string end = std::to_string(sockets.ends[1]), channel = "filedescs=" + end + "," + end;
  const char *argv[] = {path, channel.c_str(), "ring", nullptr};
  CHECK(posix_spawn(&executor, path, nullptr, nullptr, const_cast<char **>(argv), environ) == 0);
  close(sockets.ends[1]);
  return SimpleRemoteEPC::Create<RingTransport>(
      std::make_unique<DynamicThreadPoolTaskDispatcher>(std::nullopt), {}, sockets.ends[0]);
}

int executorStatus() {
  int status;
  CHECK(waitpid(executor, &status, 0) == executor);
  return status;
}

std::unique_ptr<LLJIT> makeJit(const char *path, MemoryBufferRef module) {
  auto jit = orExit(LLJITBuilder().setExecutorProcessControl(orExit(connect(path))).create());
  addIR(*jit, jit->getMainJITDylib().getDefaultResourceTracker(), module);
  return jit;
}

bool hasChildren() { return waitpid(-1, nullptr, WNOHANG) >= 0; }

/// Runs a file's `main`. With the ORC runtime, that is between its constructors and destructors.
int run(const jitport::ExecutorOptions &options, StringRef file) {
  auto jit = orExit(jitport::createInExecutor(LLJITBuilder().setNumCompileThreads(2), options));
  JITDylib &library = jit->getMainJITDylib();
  addFile(*jit, file);
  if (options.orcRuntime.empty())
    expectError(jit->initialize(library), "need ExecutorOptions::orcRuntime");
  else
    orExit(jit->initialize(library));
  int status = orExit(control(*jit).runAsMain(orExit(jit->lookup("main")), {}));
  if (!options.orcRuntime.empty())
    orExit(jit->deinitialize(library));
  jit.reset();
  CHECK(!hasChildren());
  return status;
}

/// However a start fails, it leaves no child and no descriptor.
void starts(const char *path) {
  auto lowestFreeDescriptor = [] {
    int number = dup(2);
    return close(number), number;
  };
  int before = lowestFreeDescriptor();
  auto fails = [&](LLJITBuilder builder, const jitport::ExecutorOptions &options, StringRef text) {
    expectError(jitport::createInExecutor(builder, options).takeError(), text);
    CHECK(!hasChildren() && lowestFreeDescriptor() == before);
  };
  fails({}, {"/absent"}, "cannot start /absent: No such file");
  fails({}, {"true"}, "closed the socket before it offered a ring");
  fails({}, {path, {}, "/absent.a"}, "No such file");
  LLJITBuilder foreign;
  foreign.setJITTargetMachineBuilder(JITTargetMachineBuilder(Triple("sparc-linux-gnu")));
  fails(std::move(foreign), {path}, "No available targets");
}

/// The executor gets its options.
void timeout(const char *path) {
  auto jit = orExit(jitport::createInExecutor(LLJITBuilder(), {path, {"--call-timeout=1s"}}));
  ExecutorAddr pause = orExit(jit->lookup(*jit->getProcessSymbolsJITDylib(), "pause"));
  expectError(control(*jit).runAsIntFunction(pause, 0).takeError(), "disconnecting");
}

/// A wrapper function whose result is its argument. A result of up to 8 bytes lies in its pointer.
constexpr StringRef ECHO = R"(
  declare ptr @malloc(i64)
  declare ptr @memcpy(ptr, ptr, i64)
  define {ptr, i64} @echo(ptr %bytes, i64 %len) {
    %word = alloca ptr
    store ptr null, ptr %word
    %isShort = icmp ule i64 %len, 8
    br i1 %isShort, label %short, label %long
  short:
    call ptr @memcpy(ptr %word, ptr %bytes, i64 %len)
    br label %done
  long:
    %copy = call ptr @malloc(i64 %len)
    call ptr @memcpy(ptr %copy, ptr %bytes, i64 %len)
    store ptr %copy, ptr %word
    br label %done
  done:
    %data = load ptr, ptr %word
    %half = insertvalue {ptr, i64} poison, ptr %data, 0
    %whole = insertvalue {ptr, i64} %half, i64 %len, 1
    ret {ptr, i64} %whole
  })";

/// Frames of every length, from none to many rings full, go both ways on several threads.
void traffic(const char *path) {
  auto jit = makeJit(path, {ECHO, "echo"});
  ExecutorAddr function = orExit(jit->lookup("echo"));
  auto echo = [&](int seed) {
    std::mt19937 random(seed);
    for (size_t len = 0; len <= 4 << 20; len = len < 512 ? len + 1 : 2 * len) {
      std::vector<char> sent(len);
      std::generate(sent.begin(), sent.end(), std::ref(random));
      auto back = control(*jit).callWrapper(function, sent);
      CHECK(StringRef(back.data(), back.size()) == StringRef(sent.data(), len));
    }
  };
  std::thread others[] = {std::thread(echo, 1), std::thread(echo, 2)};
  echo(0);
  for (std::thread &other : others)
    other.join();
  jit.reset();
  CHECK(executorStatus() == 0);
}

/// A call that is running fails when the executor dies, and so does every later one.
void death(const char *path) {
  auto jit = makeJit(path, {"", "nothing"});
  std::string reported;
  jit->getExecutionSession().setErrorReporter(
      [&](Error it) { reported += toString(std::move(it)); });
  ExecutorAddr raise = orExit(jit->lookup(*jit->getProcessSymbolsJITDylib(), "raise"));
  expectError(control(*jit).runAsIntFunction(raise, SIGKILL).takeError(), "disconnecting");
  expectError(control(*jit).runAsIntFunction(raise, 0).takeError(), "disconnecting");
  CHECK(WTERMSIG(executorStatus()) == SIGKILL);
  jit.reset();
  CHECK(StringRef(reported).contains("jitport: the executor has gone"));
}

/// The executor sees the end as soon as there is one, and not when the transport is destroyed.
void disconnection(const char *path) {
  auto control = orExit(connect(path));
  orExit(control->disconnect());
  CHECK(executorStatus() == 0);
}

#if LLVM_VERSION_MAJOR >= 22
using Payload = shared::WrapperFunctionBuffer;
#else
using Payload = SimpleRemoteEPCArgBytesVector;
#endif

/// A transport whose executor is played by this program.
struct Duet : SimpleRemoteEPCTransportClient {
  jitport_stream *far = nullptr;
  std::string payloads;
  std::promise<std::string> ending;
  std::unique_ptr<RingTransport> transport;

  explicit Duet(bool offers = true) {
    Sockets sockets;
    if (offers)
      CHECK(jitport_stream_offer(sockets.ends[1], &far) == JITPORT_OK);
    close(sockets.ends[1]);
    transport = orExit(RingTransport::Create(*this, sockets.ends[0], 100));
    orExit(transport->start());
  }

  ~Duet() override { jitport_stream_free(far); }

  Expected<HandleMessageAction> handleMessage(SimpleRemoteEPCOpcode opcode, uint64_t, ExecutorAddr,
                                              Payload payload) override {
    payloads.append(payload.data(), payload.size());
    if (opcode == SimpleRemoteEPCOpcode::Setup)
      return createStringError("the client objects");
    return opcode == SimpleRemoteEPCOpcode::Hangup ? EndSession : ContinueSession;
  }

  void handleDisconnect(Error error) override { ending.set_value(toString(std::move(error))); }

  /// The executor sends these words, a byte at a time, and leaves.
  std::string endingAfter(ArrayRef<uint64_t> words) {
    for (size_t at = 0; at < 8 * words.size(); at++)
      jitport_stream_write(far, reinterpret_cast<const char *>(words.data()) + at, 1);
    jitport_stream_free(std::exchange(far, nullptr));
    return ending.get_future().get();
  }
};

void frames() {
  constexpr uint64_t SETUP = 0, HANGUP = 1, RESULT = 2, TEXT = 0x2e2e2e6574796220;
  const std::string gone = "jitport: the executor has gone", sent = "jitport: the executor sent ";
  Duet polite;
  CHECK(polite.endingAfter({40, RESULT, 0, 0, TEXT, 32, HANGUP, 0, 0, 40, RESULT, 0, 0, TEXT}) ==
        "");
  CHECK(polite.payloads == " byte...");
  expectError(polite.transport->sendMessage({}, 0, {}, {}), "the connection has ended");

  // LLVM's client must hear of a disconnection before it is destroyed, even if there was no offer.
  Duet absent(false);
  CHECK(absent.endingAfter({}) == "jitport: the peer closed the socket before it offered a ring");
  expectError(absent.transport->sendMessage({}, 0, {}, {}), "the connection has ended");

  CHECK(Duet().endingAfter({}) == gone);
  CHECK(Duet().endingAfter({40, RESULT}) == gone);
  CHECK(Duet().endingAfter({100, RESULT, 0, 0, TEXT}) == gone);
  CHECK(Duet().endingAfter({32, SETUP, 0, 0}) == "the client objects");
  CHECK(Duet().endingAfter({32, 256 + RESULT, 0, 0}) == sent + "the opcode 258");
  for (uint64_t len : {uint64_t(31), uint64_t(101), UINT64_MAX})
    CHECK(Duet().endingAfter({len, RESULT, 0, 0}) ==
          sent + "a frame of " + std::to_string(len) + " bytes, and the range is 32 to 100");

  // Small words make frames that are whole, cut, or wrong. Each run must come to an end.
  std::mt19937 random(1);
  for (int round = 0; round < 200; round++) {
    std::vector<uint64_t> words(random() % 24);
    for (size_t at = 0; at < words.size(); at++)
      words[at] = at % 4 ? random() % 5 : 30 + random() % 4 + random() % 2 * 32;
    Duet duet;
    duet.endingAfter(words);
    CHECK(duet.payloads.size() <= 8 * words.size());
  }
}

/// An executor that has stopped reading cannot keep the controller from leaving.
void deafness() {
  Duet duet;
  std::thread writer([&] {
    std::vector<char> large(8 << 20);
    expectError(duet.transport->sendMessage({}, 0, {}, large), "jitport: ");
  });
  char first;
  size_t len;
  CHECK(jitport_stream_read(duet.far, &first, 1, &len) == JITPORT_OK);
  duet.transport->disconnect();
  writer.join();
  CHECK(duet.ending.get_future().get() == "");
}

} // namespace

int main(int argc, char **argv) {
  CHECK(argc >= 3);
  const char *path = argv[1];
  StringRef act = argv[2];
  startLLVM();
  if (act == "run")
    return run({path, {}, argc == 5 ? argv[3] : ""}, argv[argc - 1]);
  else if (act == "starts")
    starts(path);
  else if (act == "timeout")
    timeout(path);
  else if (act == "traffic")
    traffic(path);
  else if (act == "death")
    death(path);
  else if (act == "disconnection")
    disconnection(path);
  else if (act == "frames")
    frames();
  else if (act == "deafness")
    deafness();
  else
    CHECK(!"a known act");
}
