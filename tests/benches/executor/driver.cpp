// Does one round of one kind of work through LLVM's own controller class, and prints its cost.
//
//     driver EXECUTOR WORK [one-core]
//
// With ON_RING defined, the transport is jitport's. Any wrong result ends it with a message and a
// non-zero status.

#include "llvm/ExecutionEngine/Orc/Shared/OrcRTBridge.h"
#include "llvm/ExecutionEngine/Orc/SimpleRemoteEPC.h"

#ifdef ON_RING
#include <jitport_llvm.h>
#endif

#include <atomic>
#include <chrono>
#include <fcntl.h>
#include <fstream>
#include <map>
#include <sched.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

using namespace llvm;
using namespace llvm::orc;
using namespace std::chrono_literals;

namespace {

const ExitOnError orExit("driver: ");

void require(bool condition, const char *otherwise) {
  if (!condition)
    orExit(createStringError(otherwise));
}

/// A block of x86-64 code that ends with `int f(int n) { return n + addend; }`. The function comes
/// last, so that it runs only if the executor has copied the block to its end.
class Code {
public:
  explicit Code(size_t size) : bytes(size, INT3) {}

  void setAddend(int32_t addend) {
    char function[FUNCTION_SIZE] = {'\x8d', '\x87', 0, 0, 0, 0, '\xc3'}; // lea eax, [rdi+…]; ret
    memcpy(function + 2, &addend, sizeof addend);
    memcpy(&bytes[entryOffset()], function, sizeof function);
  }

  size_t entryOffset() const { return bytes.size() - FUNCTION_SIZE; }
  ArrayRef<char> content() const { return bytes; }

private:
  static constexpr char INT3 = '\xcc';
  static constexpr size_t FUNCTION_SIZE = 7;
  std::vector<char> bytes;
};

/// Not fork: copying this large process would hide the executor's own start-up time.
pid_t launch(const char *path, int input, int output, const char *lastWord = nullptr) {
  auto ends = "filedescs=" + std::to_string(input) + "," + std::to_string(output);
  const char *argv[] = {path, ends.c_str(), lastWord, nullptr};
  pid_t pid;
  require(posix_spawn(&pid, path, nullptr, nullptr, const_cast<char **>(argv), environ) == 0,
          "cannot spawn");
  return pid;
}

#ifdef ON_RING
std::unique_ptr<SimpleRemoteEPC> connect(const char *path, pid_t &pid) {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "no sockets");
  fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  pid = launch(path, ends[1], ends[1], "ring");
  close(ends[1]);
  auto epc = orExit(SimpleRemoteEPC::Create<jitport::RingTransport>(
      std::make_unique<InPlaceTaskDispatcher>(), {}, ends[0]));
  close(ends[0]);
  return epc;
}
#else
/// Over two pipes, as llvm-jitlink does.
std::unique_ptr<SimpleRemoteEPC> connect(const char *path, pid_t &pid) {
  int requests[2], replies[2];
  require(pipe(requests) == 0 && pipe(replies) == 0, "no pipes");
  fcntl(requests[1], F_SETFD, FD_CLOEXEC);
  fcntl(replies[0], F_SETFD, FD_CLOEXEC);
  pid = launch(path, requests[0], replies[1]);
  close(requests[0]);
  close(replies[1]);
  return orExit(SimpleRemoteEPC::Create<FDSimpleRemoteEPCTransport>(
      std::make_unique<InPlaceTaskDispatcher>(), {}, replies[0], requests[1]));
}
#endif

/// An executor process, and the connection to it.
class Executor {
public:
  explicit Executor(const char *path) {
    epc = connect(path, pid);
    orExit(epc->getBootstrapSymbols({
        {manager, rt::SimpleExecutorMemoryManagerInstanceName},
        {reserveFn, rt::SimpleExecutorMemoryManagerReserveWrapperName},
        {initializeFn, rt::SimpleExecutorMemoryManagerInitializeWrapperName},
        {releaseFn, rt::SimpleExecutorMemoryManagerReleaseWrapperName},
        {runAsIntFn, rt::RunAsIntFunctionWrapperName},
    }));
  }

  ~Executor() {
    orExit(epc->disconnect());
    int status;
    require(waitpid(pid, &status, 0) == pid && status == 0, "the executor ended badly");
  }

  /// Reserves memory, initializes it with `code`, and returns its base.
  ExecutorAddr load(const Code &code) {
    uint64_t size = alignTo(code.content().size(), epc->getPageSize());
    ExecutorAddr base = ask<rt::SPSSimpleExecutorMemoryManagerReserveSignature>(reserveFn, size);
    tpctypes::FinalizeRequest request;
    request.Segments.push_back({MemProt::Read | MemProt::Exec, base, size, code.content()});
    auto key = ask<rt::SPSSimpleExecutorMemoryManagerInitializeSignature>(initializeFn, request);
    require(key == base, "wrong key");
    return base;
  }

  void release(ExecutorAddr base) {
    Error result = Error::success();
    orExit(epc->callSPSWrapper<rt::SPSSimpleExecutorMemoryManagerReleaseSignature>(
        releaseFn, result, manager, ArrayRef(base)));
    orExit(std::move(result));
  }

  int call(ExecutorAddr function, int32_t argument) {
    return orExit(epc->runAsIntFunction(function, argument));
  }

  /// Starts a call. `done` gets the result, on the thread that reads it.
  template <typename Done> void startCall(ExecutorAddr function, int32_t argument, Done done) {
    auto onResult = [done](Error error, int32_t result) {
      orExit(std::move(error));
      done(result);
    };
    epc->callSPSWrapperAsync<rt::SPSRunAsIntFunctionSignature>(
        ExecutorProcessControl::RunInPlace(), runAsIntFn, onResult, function, argument);
  }

  double residentBytes() const {
    std::ifstream rollup("/proc/" + std::to_string(pid) + "/smaps_rollup");
    for (std::string word; rollup >> word && word != "Rss:";) {
    }
    double kib = 0;
    require(bool(rollup >> kib), "cannot read the resident size");
    return kib * 1024;
  }

  std::chrono::nanoseconds cpuTime() const {
    clockid_t clock;
    timespec time;
    require(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0,
            "cannot read the CPU time");
    return time.tv_sec * 1s + time.tv_nsec * 1ns;
  }

private:
  /// Calls a function of the memory manager that returns an address.
  template <typename Signature, typename Argument>
  ExecutorAddr ask(ExecutorAddr function, const Argument &argument) {
    Expected<ExecutorAddr> result((ExecutorAddr()));
    orExit(epc->callSPSWrapper<Signature>(function, result, manager, argument));
    return orExit(std::move(result));
  }

  pid_t pid;
  std::unique_ptr<SimpleRemoteEPC> epc;
  ExecutorAddr manager, reserveFn, initializeFn, releaseFn, runAsIntFn;
};

/// The mean time of `step(1)` to `step(count)`.
template <typename Step> double secondsEach(int count, Step step) {
  auto start = std::chrono::steady_clock::now();
  for (int i = 1; i <= count; i++)
    step(i);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

/// Loads `int f(int n) { return n + 1; }`.
ExecutorAddr loadIncrement(Executor &executor) {
  Code code(16);
  code.setAddend(1);
  return executor.load(code) + code.entryOffset();
}

double spawn(const char *path) {
  return secondsEach(50, [&](int) { Executor executor(path); });
}

double call(const char *path) {
  Executor executor(path);
  ExecutorAddr increment = loadIncrement(executor);
  return secondsEach(4000, [&](int n) {
    require(executor.call(increment, n) == n + 1, "wrong result");
  });
}

double inFlight(const char *path) {
  constexpr int CALLS = 2000;
  Executor executor(path);
  ExecutorAddr increment = loadIncrement(executor);
  auto batch = [&](int) {
    std::atomic<int> pending = CALLS;
    // Shared, because the reading thread may still be inside `set_value` when the wait ends.
    auto answered = std::make_shared<std::promise<void>>();
    auto allAnswered = answered->get_future();
    for (int n = 0; n < CALLS; n++)
      executor.startCall(increment, n, [&pending, answered, n](int result) {
        require(result == n + 1, "wrong result");
        if (--pending == 0)
          answered->set_value();
      });
    allAnswered.wait();
  };
  return secondsEach(3, batch) / CALLS;
}

template <size_t SIZE, int COUNT> double load(const char *path) {
  Executor executor(path);
  Code code(SIZE);
  return secondsEach(COUNT, [&](int n) {
    code.setAddend(n);
    ExecutorAddr base = executor.load(code);
    require(executor.call(base + code.entryOffset(), 1) == n + 1, "wrong result");
    executor.release(base);
  });
}

/// Long enough for an executor to finish what it does after answering.
constexpr auto SETTLE = 50ms;

double resident(const char *path) {
  Executor executor(path);
  std::this_thread::sleep_for(SETTLE);
  return executor.residentBytes();
}

/// CPU seconds for each second that passes with nothing to do.
double idle(const char *path) {
  constexpr std::chrono::duration<double> WATCH = 250ms;
  Executor executor(path);
  require(executor.call(loadIncrement(executor), 1) == 2, "wrong result");
  std::this_thread::sleep_for(SETTLE);
  auto before = executor.cpuTime();
  std::this_thread::sleep_for(WATCH);
  return (executor.cpuTime() - before) / WATCH;
}

/// Threads and children that start later inherit this.
void stayOnThisCore() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(sched_getcpu(), &cores);
  require(sched_setaffinity(0, sizeof cores, &cores) == 0, "cannot pin to one core");
}

} // namespace

int main(int argc, char **argv) {
  const std::map<StringRef, double (*)(const char *)> works = {
      {"spawn", spawn},
      {"call", call},
      {"in-flight", inFlight},
      {"load-small", load<1 << 10, 600>},
      {"load-large", load<16 << 20, 4>},
      {"resident", resident},
      {"idle", idle},
  };
  bool oneCore = argc == 4 && StringRef(argv[3]) == "one-core";
  require((argc == 3 || oneCore) && works.count(argv[2]), "usage: driver EXECUTOR WORK [one-core]");
  if (oneCore)
    stayOnThisCore();
  printf("%.9g\n", works.at(argv[2])(argv[1]));
}
